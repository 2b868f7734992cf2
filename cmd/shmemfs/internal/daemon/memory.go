package daemon

import (
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"

	"shmemfs/config/units"
	"shmemfs/heap"
	"shmemfs/internal/locality"
	"shmemfs/job/state"
	"shmemfs/rdma"
)

const nodesDir = "/sys/devices/system/node"

func (p *PE) makeMemory(rails []rdma.Choice) (m state.Memory, err error) {
	m.Place, err = p.chooseNUMANode(rails)
	if err != nil {
		return m, err
	}
	m.Limit, err = heap.MemoryLimit()
	if err != nil {
		return m, err
	}
	m.Inbox, err = heap.NewInbox(p.spec.NPEs)
	if err != nil {
		return m, err
	}
	if p.spec.HasBacking() {
		m.Heap, err = p.openBacking(m.Inbox)
	} else {
		m.Heap, err = p.newHeap(m)
	}
	return m, err
}

func (p *PE) openBacking(inbox *heap.Inbox) (memory *heap.Segment, err error) {
	spec, name := p.spec, p.spec.Backing
	if name == "" {
		name = fmt.Sprint("sysv:", spec.SysV)
		memory, err = heap.AttachSysV(spec.SysV, inbox)
	} else {
		var discard func()
		memory, discard, err = heap.OpenFile(name, spec.Size, inbox)
		if err == nil {
			p.discard = discard
		}
	}
	if err != nil {
		return nil, fmt.Errorf("backing: %w", err)
	}
	if spec.SizeGiven && memory.Size() != spec.Size {
		p.warn("%s has %d bytes, so that is the heap's size, not size=%d", name, memory.Size(), spec.Size)
	}
	p.detail("heap", "%s, in %s", units.FormatSize(memory.Size()), name)
	return memory, nil
}

func (p *PE) newHeap(m state.Memory) (*heap.Segment, error) {
	size, create := p.spec.Size, heap.New
	if size > m.Limit.Bytes {
		return nil, fmt.Errorf("size=%d (%s) is more than the %d bytes (%s) that %s can hold: lower size=",
			size, units.FormatSize(size), m.Limit.Bytes, units.FormatSize(m.Limit.Bytes), m.Limit.Of)
	}
	if p.spec.HugePages == "reserved" {
		create = heap.NewReserved
	}
	memory, err := create(state.HeapName, size, m.Inbox)
	if err == nil {
		m.Place(memory)
		err = memory.Seal()
	}
	if err == nil && p.spec.HugePages == "transparent" {
		err = memory.MakeTransparent()
	}
	if p.spec.HugePages != "off" && err != nil {
		return nil, fmt.Errorf("hugepages=%s: %w", p.spec.HugePages, err)
	} else if p.spec.HugePages != "off" {
		p.detail("hugepages", "%s: %d of %d bytes", p.spec.HugePages, min(memory.HugeBytes(), size), size)
	}
	p.detail("heap", "%s of anonymous memory", units.FormatSize(size))
	return memory, err
}

// chooseNUMANode picks a NUMA node and moves this process's threads there. It returns a function that
// puts a segment's memory on the same node.
func (p *PE) chooseNUMANode(rails []rdma.Choice) (place func(*heap.Segment), _ error) {
	nowhere := func(why string) (func(*heap.Segment), error) {
		p.detail("numa", "no placement: %s", why)
		return func(*heap.Segment) {}, nil
	}
	node, err := strconv.Atoi(p.spec.NUMA)
	layout := locality.Read(nodesDir)
	cpus := layout[node].CPUs
	switch _, exists := layout[node]; {
	case err == nil && !exists:
		return nil, fmt.Errorf("numa=%d: this host has no such node; `numactl -H` lists them", node)
	case err == nil:
	case p.spec.NUMA == "off":
		return nowhere("numa=off")
	case len(rails) == 0:
		return nowhere("no RDMA port is in use")
	case rails[0].NUMANode < 0:
		return nowhere(rails[0].Name() + " is on no node")
	default:
		node, cpus = rails[0].NUMANode, rails[0].LocalCPUs
	}
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, err
	}
	near, threads := locality.Within(allowed, cpus), "none of its CPUs is allowed, so threads stay where they are"
	if near.Count() > 0 {
		if err := locality.Confine(near); err != nil {
			return nil, fmt.Errorf("numa: %w", err)
		}
		threads = fmt.Sprintf("threads on %d of its CPUs", near.Count())
	}
	p.detail("numa", "memory on node %d; %s", node, threads)
	return func(s *heap.Segment) {
		if err := s.Prefer(node); err != nil {
			p.detail("numa", "memory could not be placed on node %d (%v); %s", node, err, threads)
		}
	}, nil
}
