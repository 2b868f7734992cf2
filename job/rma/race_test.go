//go:build race

package rma_test

// allocationSlack allows for the race detector, which empties pools at random.
const allocationSlack = 2
