package main

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"shmemfs/integration/cluster"
)

const workingSet = 256 << 20

// bench starts what the rows need, each thing at its first use.
type bench struct {
	dir  string // a tmpfs
	jobs map[string]*cluster.Job
	once map[string]func() (string, error)
}

func newBench() (*bench, error) {
	b := &bench{dir: cluster.Work() + "/tmpfs", jobs: map[string]*cluster.Job{}, once: map[string]func() (string, error){}}
	_, err := cluster.Script{Text: fmt.Sprintf("mkdir %[1]s; mount -t tmpfs -o mode=1777,size=12g tmpfs %[1]s; head -c %d /dev/urandom > %[1]s/data", b.dir, workingSet)}.Run()
	return b, err
}

var (
	shm   = cluster.Path{Name: "shm"}
	huge  = cluster.Path{Name: "huge", Options: "hugepages=transparent"}
	user  = cluster.Path{Name: "shm, not root", AsUser: true}
	tcp   = cluster.Path{Name: "TCP", Options: "transport=tcp"}
	plain = cluster.Path{Name: "TCP, `encrypt=off`", Options: "transport=tcp,encrypt=off"}
)

func (b *bench) job(path cluster.Path, npes int, options string) (*cluster.Job, error) {
	key := fmt.Sprint(path, npes, options)
	if j := b.jobs[key]; j != nil {
		return j, nil
	}
	j, err := cluster.NewJob(path, npes, options)
	if err != nil {
		return nil, err
	}
	b.jobs[key] = j
	return j, j.Start()
}

func (b *bench) stopJobs() (err error) {
	for _, j := range b.jobs {
		err = errors.Join(err, j.Stop())
	}
	clear(b.jobs)
	clear(b.once)
	return err
}

// run runs a script that knows $T, the tmpfs, and $P, the programs.
func (b *bench) run(script cluster.Script) (string, error) {
	script.Limit = 10 * time.Minute
	script.Text = `. $P/lib.sh; ` + script.Text
	script.Env = append(script.Env, "T="+b.dir, "P="+cluster.Work()+"/programs", "ROOT="+cluster.Root(),
		fmt.Sprint("RUN_TIME=", runTime.Seconds()), fmt.Sprint("ROUNDS=", *rounds), "PYTHONDONTWRITEBYTECODE=1", "OPENBLAS_NUM_THREADS=1")
	return script.Run()
}

// prepare runs a script once for each table.
func (b *bench) prepare(script cluster.Script) error {
	key := fmt.Sprint(script)
	if b.once[key] == nil {
		b.once[key] = sync.OnceValues(func() (string, error) { return b.run(script) })
	}
	_, err := b.once[key]()
	return err
}

// samples reads the lines "sample SECONDS CPU LABEL" that the programs print.
func samples(output string) (labels []string, runs map[string][]sample) {
	runs = map[string][]sample{}
	for text := range strings.Lines(output) {
		var s sample
		if _, err := fmt.Sscanf(text, "sample %g %g", &s.time, &s.cpu); err == nil {
			label := strings.Join(strings.Fields(text)[3:], " ")
			runs[label] = append(runs[label], s)
			if len(runs[label]) == 1 {
				labels = append(labels, label)
			}
		}
	}
	return labels, runs
}

func (b *bench) sample(script cluster.Script) (sample, error) {
	output, err := b.run(script)
	if labels, runs := samples(output); err == nil && len(labels) == 1 {
		return median(runs[labels[0]]), nil
	}
	return sample{}, errors.Join(err, fmt.Errorf("no sample in %q", output))
}

// program is a contender that needs no job.
func (b *bench) program(name, text string) contender {
	return contender{name, func() (sample, error) { return b.sample(cluster.Script{Text: text}) }}
}

// inJob is a contender that runs beside a job.
func (b *bench) inJob(path cluster.Path, npes int, options, text string) contender {
	return contender{"shmemfs", func() (sample, error) {
		j, err := b.job(path, npes, options)
		if err != nil {
			return sample{}, err
		}
		return b.sample(j.Script(text))
	}}
}

// A remote is some way to reach a file of the working set. It makes a contender of a
// script, which finds that way in $FILE, and the same bytes at their source in $SOURCE.
type remote func(text string) contender

func (b *bench) peer(path cluster.Path) remote {
	return func(text string) contender {
		return b.inJob(path, 2, "", "export FILE=$M0/pe/1/heap SOURCE=$M1/ptr/self/heap; "+text)
	}
}

// rival starts one of the servers of programs/lib.sh. direct says that its file is coherent only with O_DIRECT.
func (b *bench) rival(name, server string, direct bool) remote {
	return func(text string) contender {
		return contender{name, func() (sample, error) {
			if err := b.prepare(cluster.Script{Text: "serve " + server}); err != nil {
				return sample{}, err
			}
			return b.sample(cluster.Script{Text: fmt.Sprintf("export FILE=$T/%s/disk SOURCE=$T/disk DIRECT=%s; %s", server, map[bool]string{true: "1"}[direct], text)})
		}}
	}
}

func fileRow(work string, bytes int64, target float64, text string, remotes ...remote) row {
	r := row{work: work, bytes: bytes, target: target}
	for _, reach := range remotes {
		r.contenders = append(r.contenders, reach(text))
	}
	return r
}
