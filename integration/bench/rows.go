package main

import (
	"fmt"
	"strings"
	"sync"

	"shmemfs/config/units"
	"shmemfs/integration/cluster"
)

const kib, mib = 1 << 10, 1 << 20

func (b *bench) rivals() (tmpfs, nbd, sftp, ssh remote) {
	return b.rival("tmpfs", "tmpfs", false), b.rival("nbdfuse", "nbd", true), b.rival("sshfs, plain", "sftp", false), b.rival("sshfs over ssh", "ssh", false)
}

func (b *bench) targets() (rows []row) {
	tmpfs, nbd, sftp, ssh := b.rivals()
	fio := func(name string, target float64, sizes []int64, remotes ...remote) {
		for _, size := range sizes {
			for _, way := range []string{"read", "write"} {
				rows = append(rows, fileRow(fmt.Sprintf("%s, %s %s", name, units.FormatSize(size), way), size, target, fmt.Sprint("python3 $P/fio.py ", way, " ", size), remotes...))
			}
		}
	}
	large := []int64{128 * kib, mib}
	fio("passthrough", 0.95, large, b.peer(shm), tmpfs)
	fio("passthrough", 0.8, []int64{4 * kib}, b.peer(shm), tmpfs)
	fio("passthrough, huge pages", 0, []int64{4 * kib, mib}, b.peer(huge), tmpfs)
	fio(user.Name, 6, []int64{4 * kib}, b.peer(user), nbd)
	fio(tcp.Name, 4, []int64{8, 4 * kib}, b.peer(tcp), nbd, sftp)
	fio(tcp.Name, 4, large, b.peer(tcp), ssh)
	fio(plain.Name, 2, large, b.peer(plain), nbd, sftp)

	script := func(path cluster.Path, name string) contender {
		return b.inJob(path, 2, "", "python3 $P/operations.py '"+name+"'")
	}
	oshmem := func(test string) contender { return b.program("OpenSHMEM in C", "openshmem "+test) }
	rows = append(rows,
		row{work: plain.Name + ", `copy` of 64 MiB, get", bytes: 64 * mib, target: 2, contenders: []contender{script(plain, "copy 64 MiB, get"), oshmem("get")}},
		row{work: plain.Name + ", `copy` of 64 MiB, put", bytes: 64 * mib, target: 2, contenders: []contender{script(plain, "copy 64 MiB, put"), oshmem("put")}},
		row{work: "TCP, `gather` of 100,000 rows of 64 B", target: 20, contenders: []contender{script(tcp, "gather 100,000 rows of 64 B"), oshmem("rows")}},
		row{work: "TCP, `fetch_add` from Python", target: 2, contenders: []contender{script(tcp, "fetch_add"), b.program("redis-py", "serve redis; python3 $P/incr.py")}},
		row{work: "shm, `reduce` of 64 MiB", bytes: 64 * mib, target: 1.5, contenders: []contender{script(shm, "reduce 64 MiB"), b.program("MPI_Allreduce", "allreduce vader")}},
		row{work: plain.Name + ", `reduce` of 64 MiB", bytes: 64 * mib, target: 1.5, contenders: []contender{script(plain, "reduce 64 MiB"), b.program("MPI_Allreduce", "allreduce tcp")}},
	)
	guest := sync.OnceValues(func() (string, error) { return b.run(cluster.Script{Text: "RDMA_VM_CPUS=2 in_guest beside_perftest"}) })
	for way, tool := range []string{"ib_read_bw", "ib_write_bw"} {
		name := []string{"get", "put"}[way]
		rows = append(rows, row{work: "emulated verbs, `copy` of 16 MiB, " + name, target: 0.9,
			contenders: []contender{recorded("shmemfs", "copy 16 MiB, "+name, guest), recorded(tool, tool, guest)}})
	}
	return append(rows, row{work: plain.Name + ", one 8 B get", contenders: []contender{b.peer(plain)("python3 $P/fio.py read 8"), oshmem("word")}})
}

// recorded is a contender whose runs one script makes, alternating with its rival's.
func recorded(name, label string, script func() (string, error)) contender {
	return contender{name, func() (sample, error) {
		output, err := script()
		if _, runs := samples(output); len(runs[label]) >= *rounds {
			return median(runs[label]), err
		}
		return sample{}, fmt.Errorf("%v: too few samples of %s in %s", err, label, output)
	}}
}

func (b *bench) files() (rows []row) {
	tmpfs, nbd, sftp, _ := b.rivals()
	for _, tool := range []struct {
		work  string
		bytes int64
		text  string
	}{
		{"`cat`", workingSet, `dd if=$T/data of=$SOURCE bs=1M conv=notrunc status=none; timed 'cat $FILE > /dev/null'; cmp $FILE $SOURCE`},
		{"`cp` to it", workingSet, `timed 'cp $T/data $FILE'; cmp $T/data $SOURCE`},
		{"`dd` to it, 512 B blocks", 2 * mib, `timed 'dd if=$T/data of=$FILE count=4096 conv=notrunc status=none'; cmp -n 2M $T/data $SOURCE`},
		{"unaligned 100,003 B read", 100003, "python3 $P/fio.py read 100003"},
		{"open and close", 0, "python3 $P/operations.py 'open and close'"},
		{"4 KiB read, 4 clients", 0, "python3 $P/fio.py read 4096 4"},
		{"4 KiB read, 16 clients", 0, "python3 $P/fio.py read 4096 16"},
		{"4 KiB write, 16 clients", 0, "python3 $P/fio.py write 4096 16"},
	} {
		rivals := []remote{sftp}
		if strings.Contains(tool.text, "fio.py") { // the other tools would use nbdfuse's cache
			rivals = append(rivals, nbd)
		}
		rows = append(rows,
			fileRow("passthrough, "+tool.work, tool.bytes, 0, tool.text, b.peer(shm), tmpfs),
			fileRow("TCP, "+tool.work, tool.bytes, 0, tool.text, append([]remote{b.peer(tcp)}, rivals...)...))
	}
	const touch = `timed 'dd if=$T/data of=$FILE bs=1M conv=notrunc status=none' 'fallocate -p -l 256M ${SOURCE/\/ptr/}'; cmp $T/data $SOURCE`
	const vast = `export FILE=$M0/pe/1/heap SOURCE=$M1/ptr/self/heap SIZE=$((4 << 30)); python3 $P/fio.py read `
	const intoAll = `timed 'cp $T/part $M0/all/x' 'head -c 64M $T/data > $T/part; rm -f $M0/all/x'; for m in $MOUNTS; do cmp $T/part $m/ptr/self/x; done`
	const eight = `timed 'for n in 1 2 3 4 5 6 7 8; do cp $T/part $T/copy$n; done' 'head -c 64M $T/data > $T/part; rm -f $T/copy?'; rm $T/copy?`
	return append(rows,
		fileRow("passthrough, first touch", workingSet, 0, touch, b.peer(shm), tmpfs),
		fileRow("TCP, first touch", workingSet, 0, touch, b.peer(tcp), sftp),
		row{work: "TCP, 1 MiB read of a 4 GiB heap", bytes: mib, contenders: []contender{b.inJob(tcp, 2, "size=4g", vast+"1048576"), renamed("a 256 MiB heap", b.peer(tcp)("python3 $P/fio.py read 1048576"))}},
		row{work: "shm, `cp` of 64 MiB into `all/`, 8 PEs", bytes: 64 * mib, contenders: []contender{b.inJob(shm, 8, "", intoAll), b.program("8 `cp` on tmpfs", eight)}},
		row{work: "TCP, `cp` of 64 MiB into `all/`, 8 PEs", bytes: 64 * mib, contenders: []contender{b.inJob(tcp, 8, "", intoAll)}},
		row{work: "`shmemfs ctl fetch`", contenders: []contender{b.inJob(shm, 2, "", `timed 'shmemfs ctl -d $M0 fetch pe/1/heap 0 > /dev/null'`), b.program("`redis-cli get`", `serve redis; timed 'redis-cli get x > /dev/null'`)}},
		row{work: "`shmemfs run -n 4 -- true`", contenders: []contender{b.program("shmemfs", `timed 'shmemfs run -n 4 -- true'`), b.program("`mpirun -n 4 true`", `timed 'mpirun.openmpi -n 4 true'`)}},
	)
}

func renamed(name string, c contender) contender { return contender{name, c.run} }

func (b *bench) polling() (rows []row) {
	for _, path := range []cluster.Path{user, tcp} {
		for _, work := range []string{"barrier", "reduce 1 MiB", "4 KiB get by every PE", "fetch_add by every PE", "lock hand-over"} {
			text := "python3 $P/operations.py '" + work + "'"
			rows = append(rows, row{work: path.Name + ", " + work, target: 0.9,
				contenders: []contender{b.inJob(path, 16, "size=4m", text), renamed("`spin=0`", b.inJob(path, 16, "size=4m,spin=0", text))}})
		}
	}
	return rows
}

// operations is every kind of ctl line, from Python, on each transport.
func (b *bench) operations() (string, error) {
	var labels []string
	var columns []map[string][]sample
	const all = "every_operation"
	for _, path := range []*cluster.Path{&shm, &tcp, &plain, nil} {
		script := cluster.Script{Text: "in_guest every_operation"}
		if path != nil {
			j, err := b.job(*path, 2, "")
			if err != nil {
				return "", err
			}
			script = j.Script(all)
		}
		output, err := b.run(script)
		if err != nil {
			return "", err
		}
		found, runs := samples(output)
		columns = append(columns, runs)
		if labels == nil {
			labels = found
		}
	}
	text := heading("operation", shm.Name, tcp.Name, plain.Name, "emulated verbs")
	for _, label := range labels {
		cells := []string{label}
		for _, runs := range columns {
			cells = append(cells, "-")
			if runs[label] != nil {
				s := median(runs[label])
				cells[len(cells)-1] = fmt.Sprintf("%s (%s)", seconds(s.time), seconds(s.cpu))
			}
		}
		text += line(cells...) + "\n"
	}
	return text, nil
}

func (b *bench) scale() (string, error) {
	text := heading("PEs", "start and end", "barrier", "most connections of a PE", "memory of a PE", "resident", "idle CPU of a PE")
	for _, npes := range []int{2, 16, 64, 256} {
		output, err := b.run(cluster.Script{Text: fmt.Sprint("python3 $P/scale.py ", npes)})
		var start, barrier, idle float64
		var connections, private, resident int64
		if err == nil {
			_, err = fmt.Sscan(output, &start, &barrier, &connections, &private, &resident, &idle)
		}
		if err != nil {
			return "", err
		}
		text += line(fmt.Sprint(npes), seconds(start), seconds(barrier), fmt.Sprint(connections), units.FormatSize(private), units.FormatSize(resident), fmt.Sprintf("%.3f%%", 100*idle)) + "\n"
	}
	return text, nil
}
