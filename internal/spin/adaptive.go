package spin

import "time"

// Adaptive decides how long one waiter polls. It stops the polling while waits keep
// lasting longer than the budget, as they do on a long link or a crowded host, and
// starts it again after one short wait. The zero value polls.
type Adaptive struct{ longWaits int } // in a row

// mostLongWaits is above 1 because a pause between two bursts is one long wait,
// and must not end the polling.
const mostLongWaits = 3

// Budget gives full, or 0 while polling does not pay.
func (a *Adaptive) Budget(full time.Duration) time.Duration {
	if a.longWaits >= mostLongWaits {
		return 0
	}
	return full
}

// Record takes note of a wait that has just ended, whether it polled or slept.
func (a *Adaptive) Record(start time.Time, full time.Duration) {
	// Waking from sleep takes time too, so a wait counts as long only at twice the budget.
	if time.Since(start) > 2*full {
		a.longWaits = min(a.longWaits+1, mostLongWaits)
	} else {
		a.longWaits = 0
	}
}
