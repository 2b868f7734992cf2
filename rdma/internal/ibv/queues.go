package ibv

/*
#cgo noescape post_send
#cgo nocallback post_send
#cgo noescape ibv_poll_cq
#cgo nocallback ibv_poll_cq
#include "bind.h"
*/
import "C"

import (
	"math/bits"
	"unsafe"
)

// Domain is a protection domain with one completion queue and one shared receive queue.
type Domain struct {
	device  *Device
	pd      *C.struct_ibv_pd
	channel *C.struct_ibv_comp_channel
	cq      *C.struct_ibv_cq
	srq     *C.struct_ibv_srq
}

// NewDomain makes room for that many completions and shared receives.
func (d *Device) NewDomain(completions, receives int) (*Domain, error) {
	domain := &Domain{device: d}
	if err := domain.create(completions, receives); err != nil {
		domain.Close()
		return nil, err
	}
	return domain, nil
}

func (d *Domain) create(completions, receives int) (err error) {
	context := d.device.context
	d.pd, err = C.dl_ibv_alloc_pd(context)
	if d.pd == nil {
		return made("ibv_alloc_pd", d.pd, err)
	}
	d.channel, err = C.dl_ibv_create_comp_channel(context)
	if d.channel == nil {
		return made("ibv_create_comp_channel", d.channel, err)
	}
	d.cq, err = C.dl_ibv_create_cq(context, C.int(completions), nil, d.channel, 0)
	if d.cq == nil {
		return made("ibv_create_cq", d.cq, err)
	}
	d.srq, err = C.dl_ibv_create_srq(d.pd, &C.struct_ibv_srq_init_attr{attr: C.struct_ibv_srq_attr{max_wr: C.uint32_t(receives), max_sge: 1}})
	return made("ibv_create_srq", d.srq, err)
}

// Close frees the domain, after its queue pairs and regions.
func (d *Domain) Close() {
	if d.srq != nil {
		C.dl_ibv_destroy_srq(d.srq)
	}
	if d.cq != nil {
		C.dl_ibv_destroy_cq(d.cq)
	}
	if d.channel != nil {
		C.dl_ibv_destroy_comp_channel(d.channel)
	}
	if d.pd != nil {
		C.dl_ibv_dealloc_pd(d.pd)
	}
}

// Region is registered memory.
type Region struct {
	mr         *C.struct_ibv_mr
	LKey, RKey uint32
}

// Address is where a buffer outside Go's heap starts.
func Address(buffer []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buffer)))) }

// Register pins memory, which must lie outside Go's heap. If shared, peers may read and write it.
func (d *Domain) Register(memory []byte, shared bool) (Region, error) {
	access := C.int(C.IBV_ACCESS_LOCAL_WRITE)
	if shared {
		access |= remoteAccess
	}
	mr, err := C.dl_ibv_reg_mr(d.pd, unsafe.Pointer(&memory[0]), C.size_t(len(memory)), access)
	if mr == nil {
		return Region{}, made("ibv_reg_mr", mr, err)
	}
	return Region{mr, uint32(mr.lkey), uint32(mr.rkey)}, nil
}

const remoteAccess = C.IBV_ACCESS_REMOTE_READ | C.IBV_ACCESS_REMOTE_WRITE

// Close revokes the region's keys and unpins it.
func (r Region) Close() {
	if r.mr != nil {
		C.dl_ibv_dereg_mr(r.mr)
	}
}

// Status is how a work request ended.
type Status uint32

// The statuses that callers tell apart.
const (
	Success      Status = C.IBV_WC_SUCCESS
	Flushed      Status = C.IBV_WC_WR_FLUSH_ERR
	AccessDenied Status = C.IBV_WC_REM_ACCESS_ERR
)

func (s Status) Error() string { return C.GoString(C.dl_ibv_wc_status_str(uint32(s))) }

// Completion is an ibv_wc. After a failure, its length means nothing.
type Completion struct {
	ID        uint64
	Status    Status
	QueuePair uint32
	Length    int
}

// Poll hands over the completions that are ready, and counts them.
func (d *Domain) Poll(handle func(Completion)) int {
	var ready [16]C.struct_ibv_wc
	n := max(int(C.ibv_poll_cq(d.cq, C.int(len(ready)), &ready[0])), 0)
	for i := range n {
		wc := &ready[i]
		handle(Completion{uint64(wc.wr_id), Status(wc.status), uint32(wc.qp_num), int(wc.byte_len)})
	}
	return n
}

// Notify asks for a signal at the next completion: any, or only a solicited receive or a failure.
func (d *Domain) Notify(any bool) {
	solicitedOnly := C.int(1)
	if any {
		solicitedOnly = 0
	}
	C.ibv_req_notify_cq(d.cq, solicitedOnly)
}

// Completions opens the signal for AwaitCompletion.
func (d *Domain) Completions() (Signal, error) { return newSignal(d.channel.fd) }

// AwaitCompletion blocks until what Notify asked for has come.
func (d *Domain) AwaitCompletion(signal Signal) error {
	var cq *C.struct_ibv_cq
	var unused unsafe.Pointer
	err := signal.await(func() bool { return C.dl_ibv_get_cq_event(d.channel, &cq, &unused) == 0 })
	if err == nil {
		C.dl_ibv_ack_cq_events(d.cq, 1)
	}
	return err
}

// Receive adds a buffer to the shared receive queue.
func (d *Domain) Receive(id uint64, buffer []byte, lkey uint32) error {
	return failed("ibv_post_srq_recv", C.post_receive(nil, d.srq, C.uint64_t(id), C.uint64_t(Address(buffer)), C.uint32_t(len(buffer)), C.uint32_t(lkey)))
}

// QueuePair is a reliable connection's end.
type QueuePair struct {
	qp     *C.struct_ibv_qp
	id     *ID // if the connection manager made it
	Number uint32
	Inline int // the bytes that a request can carry in itself
}

// Shape is what a queue pair must hold.
type Shape struct {
	Sends  int
	Target bool // it takes receives from the shared queue; otherwise it has room for one
}

func (d *Domain) makeQueuePair(shape Shape, create func(*C.struct_ibv_qp_init_attr) (*C.struct_ibv_qp, error)) (*QueuePair, error) {
	var err error
	// There is no query for the inline limit, so ask for less until the device agrees.
	for _, inline := range []C.uint32_t{128, 32, 0} {
		attributes := C.struct_ibv_qp_init_attr{send_cq: d.cq, recv_cq: d.cq, qp_type: C.IBV_QPT_RC}
		attributes.cap = C.struct_ibv_qp_cap{max_send_wr: C.uint32_t(shape.Sends), max_send_sge: 1, max_inline_data: inline}
		if shape.Target {
			attributes.srq = d.srq
		} else {
			attributes.cap.max_recv_wr, attributes.cap.max_recv_sge = 1, 1
		}
		var qp *C.struct_ibv_qp
		qp, err = create(&attributes)
		if qp != nil {
			return &QueuePair{qp: qp, Number: uint32(qp.qp_num), Inline: int(attributes.cap.max_inline_data)}, nil
		}
	}
	return nil, made("create a queue pair", (*QueuePair)(nil), err)
}

// NewQueuePair makes a queue pair for Connect.
func (d *Domain) NewQueuePair(shape Shape) (*QueuePair, error) {
	return d.makeQueuePair(shape, func(attributes *C.struct_ibv_qp_init_attr) (*C.struct_ibv_qp, error) {
		qp, err := C.dl_ibv_create_qp(d.pd, attributes)
		return qp, err
	})
}

// Path is everything that connects a queue pair by hand.
type Path struct {
	Port, PKeyIndex, GIDIndex, SL, MTU int
	Global                             bool // packets carry GIDs
	Shared                             bool // the peer may read and write
	Reads                              int  // in flight at once
	PSN, PeerPSN, PeerQueuePair        uint32
	PeerLID                            uint16
	PeerGID                            [16]byte
}

// A request is sent again after 4.096 µs << ackTimeout, and fails after that many
// retries: about 2 s in all. Seven retries never end on Soft-RoCE.
const (
	ackTimeout    = 16
	retries       = 6
	forever       = 7  // retries while the peer has no receive ready
	notReadyDelay = 12 // 0.64 ms between those
)

// Connect takes the queue pair to the state in which it sends.
func (q *QueuePair) Connect(p Path) error {
	a := C.struct_ibv_qp_attr{
		pkey_index: C.uint16_t(p.PKeyIndex), port_num: C.uint8_t(p.Port),
		path_mtu:    uint32(bits.Len(uint(p.MTU)) - 8),
		dest_qp_num: C.uint32_t(p.PeerQueuePair), rq_psn: C.uint32_t(p.PeerPSN), sq_psn: C.uint32_t(p.PSN),
		max_dest_rd_atomic: C.uint8_t(p.Reads), max_rd_atomic: C.uint8_t(p.Reads),
		min_rnr_timer: notReadyDelay, timeout: ackTimeout, retry_cnt: retries, rnr_retry: forever,
		ah_attr: C.struct_ibv_ah_attr{dlid: C.uint16_t(p.PeerLID), sl: C.uint8_t(p.SL), port_num: C.uint8_t(p.Port)},
	}
	if p.Shared {
		a.qp_access_flags = remoteAccess
	}
	if p.Global {
		a.ah_attr.is_global = 1
		a.ah_attr.grh = C.struct_ibv_global_route{dgid: p.PeerGID, sgid_index: C.uint8_t(p.GIDIndex), hop_limit: 255}
	}
	for _, step := range []struct {
		name  string
		state uint32
		mask  C.int
	}{
		{"initialise the queue pair", C.IBV_QPS_INIT, C.IBV_QP_PKEY_INDEX | C.IBV_QP_PORT | C.IBV_QP_ACCESS_FLAGS},
		{"find a path to the peer's port", C.IBV_QPS_RTR, C.IBV_QP_AV | C.IBV_QP_PATH_MTU | C.IBV_QP_DEST_QPN | C.IBV_QP_RQ_PSN | C.IBV_QP_MAX_DEST_RD_ATOMIC | C.IBV_QP_MIN_RNR_TIMER},
		{"start the queue pair", C.IBV_QPS_RTS, C.IBV_QP_SQ_PSN | C.IBV_QP_TIMEOUT | C.IBV_QP_RETRY_CNT | C.IBV_QP_RNR_RETRY | C.IBV_QP_MAX_QP_RD_ATOMIC},
	} {
		a.qp_state = step.state
		if err := failed(step.name, C.dl_ibv_modify_qp(q.qp, &a, C.IBV_QP_STATE|step.mask)); err != nil {
			return err
		}
	}
	return nil
}

// Work is a send request. It has the layout of struct work.
type Work struct {
	ID, Local, Remote                 uint64
	Length, LKey, RKey, Opcode, Flags uint32
}

var _ = [1]struct{}{}[unsafe.Sizeof(Work{})-C.sizeof_struct_work]

// Opcodes and flags of Work, and the most that one Post takes.
const (
	Write     = C.IBV_WR_RDMA_WRITE
	Read      = C.IBV_WR_RDMA_READ
	Send      = C.IBV_WR_SEND
	Signaled  = C.IBV_SEND_SIGNALED
	Solicited = C.IBV_SEND_SOLICITED
	Inline    = C.IBV_SEND_INLINE
	MostWork  = C.MOST_WORK
)

// Post queues from one to MostWork requests.
func (q *QueuePair) Post(work []Work) error {
	return failed("ibv_post_send", C.post_send(q.qp, (*C.struct_work)(unsafe.Pointer(&work[:len(work):len(work)][0])), C.int(min(len(work), MostWork))))
}

// Receive gives a queue pair that is not a target its one buffer.
func (q *QueuePair) Receive(id uint64, buffer []byte, lkey uint32) error {
	return failed("ibv_post_recv", C.post_receive(q.qp, nil, C.uint64_t(id), C.uint64_t(Address(buffer)), C.uint32_t(len(buffer)), C.uint32_t(lkey)))
}

// Halt stops all traffic, and flushes what is queued.
func (q *QueuePair) Halt() {
	if q.id != nil {
		C.dl_rdma_disconnect(q.id.id)
	}
	C.dl_ibv_modify_qp(q.qp, &C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, C.IBV_QP_STATE)
}

// Close destroys the queue pair. The device then touches none of its buffers.
func (q *QueuePair) Close() {
	if q.id == nil {
		C.dl_ibv_destroy_qp(q.qp)
		return
	}
	C.dl_rdma_destroy_qp(q.id.id)
	q.id.Close()
}
