package daemon

import (
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"shmemfs/job/rma"
	"shmemfs/keyxchg"
)

func (p *PE) serveMetrics() error {
	if p.spec.Metrics == "" {
		return nil
	}
	listener, err := net.Listen("tcp", p.spec.Metrics)
	if err != nil {
		return fmt.Errorf("metrics=%s: %w", p.spec.Metrics, err)
	}
	registry := prometheus.NewRegistry()
	// Prometheus keeps the label "job" for itself.
	prometheus.WrapRegistererWith(prometheus.Labels{"shmem_job": p.spec.Job, "my_pe": strconv.Itoa(p.spec.PE)}, registry).MustRegister(
		prometheus.CollectorFunc(p.collect), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	server := &http.Server{Handler: routes, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute}
	go func() { _ = server.Serve(listener) }()
	p.undo = append(p.undo, func() { _ = server.Close() })
	p.detail("metrics", "http://%s/metrics", listener.Addr())
	return nil
}

func (p *PE) collect(metrics chan<- prometheus.Metric) {
	family := func(name string, kind prometheus.ValueType, help string, labels ...string) func(float64, ...string) {
		description := prometheus.NewDesc("shmemfs_"+name, help, labels, nil)
		return func(value float64, values ...string) {
			metrics <- prometheus.MustNewConstMetric(description, kind, value, values...)
		}
	}
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	operations := family("operations_total", counter, "Operations on a PE's memory.", "pe", "op")
	bytes := family("bytes_total", counter, "Bytes moved to or from a PE's memory.", "pe", "op")
	seconds := family("operation_seconds_total", counter, "Time spent on operations on a PE's memory.", "pe", "op")
	pes := family("pes", gauge, "PEs in each state.", "state")

	status, states := p.Job.Status(), map[keyxchg.State]int{keyxchg.Up: 0, keyxchg.Absent: 0, keyxchg.Down: 0}
	for _, pe := range status.PEs {
		states[pe.State]++
		for op, tally := range map[string]rma.Tally{"get": pe.Gets, "put": pe.Puts, "atomic": pe.Atomics} {
			if number := strconv.Itoa(pe.PE); tally.Count > 0 || pe.PE == status.MyPE { // no series for untouched peers
				operations(float64(tally.Count), number, op)
				bytes(float64(tally.Bytes), number, op)
				seconds(tally.Seconds, number, op)
			}
		}
	}
	for state, count := range states {
		pes(float64(count), string(state))
	}
	var total int64
	for _, segment := range status.Segments {
		total += segment.Size
	}
	family("segments", gauge, "Segments, the heap included.")(float64(len(status.Segments)))
	family("segment_bytes", gauge, "The size of this PE's part of all segments.")(float64(total))
	family("collectives_waiting", gauge, "Collectives in progress.")(float64(len(status.Collectives)))
}
