package job

import (
	"shmemfs/job/rma"
	"shmemfs/job/state/group"
	"shmemfs/keyxchg"
)

// Status is the job as this PE sees it. Making one needs no network.
type Status struct {
	Job      string          `json:"job"`
	MyPE     int             `json:"my_pe"`
	NPEs     int             `json:"n_pes"`
	PEs      []PEStatus      `json:"pes"`
	Segments []SegmentStatus `json:"segments"`
	Names    group.Status    `json:"names"`
	Contention
}

// PEStatus is one PE, and what this PE has done to its memory.
type PEStatus struct {
	PE          int           `json:"pe"`
	Host        string        `json:"host"`
	State       keyxchg.State `json:"state"`
	Incarnation int64         `json:"incarnation"`
	Transport   string        `json:"transport"`
	Reason      string        `json:"reason"`
	rma.Traffic
}

// SegmentStatus is one segment.
type SegmentStatus struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
	Lost bool   `json:"lost,omitempty"` // this PE's part
}

// Status describes the job now.
func (j *Job) Status() Status {
	status := Status{Job: j.Peers.Job(), MyPE: j.Peers.PE(), NPEs: j.Peers.NPEs(), Names: j.Catalogue.Group.Status(), Contention: j.contention()}
	for pe := range status.NPEs {
		m := j.Peers.Member(pe)
		reach := j.Peers.Describe(m)
		status.PEs = append(status.PEs, PEStatus{pe, m.Host, reach.State, m.Incarnation, reach.Transport, reach.Reason, j.RMA.Traffic(pe)})
	}
	for _, s := range j.Catalogue.Segments() {
		status.Segments = append(status.Segments, SegmentStatus{j.Catalogue.Name(s), s.Size(), s.IsLost()})
	}
	return status
}
