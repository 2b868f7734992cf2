package ibv

// #include "bind.h"
import "C"

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

var loadCM = sync.OnceValue(func() error {
	if err := loadVerbs(); err != nil {
		return err
	}
	return loaded(C.load_cm(), "librdmacm (on Debian, librdmacm1)")
})

// OpenForCM returns the connection manager's own handle for a device, the only one that it works with.
func OpenForCM(name string) (*Device, error) {
	if err := loadCM(); err != nil {
		return nil, err
	}
	var n C.int
	list, err := C.dl_rdma_get_devices(&n)
	if list == nil {
		return nil, made("rdma_get_devices", list, err)
	}
	defer C.dl_rdma_free_devices(list)
	for _, context := range unsafe.Slice(list, n) {
		if nameOf(context.device) == name {
			return &Device{context: context, borrowed: true}, nil
		}
	}
	return nil, fmt.Errorf("the connection manager does not know %s", name)
}

// ID is an rdma_cm_id with an event channel of its own.
type ID struct {
	channel *C.struct_rdma_event_channel
	id      *C.struct_rdma_cm_id
}

// succeeded words the error of a call that returns -1 and sets errno.
func succeeded(call string, result C.int, err error) error {
	if result == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", call, err)
}

func newID() (*ID, error) {
	channel, err := C.dl_rdma_create_event_channel()
	if channel == nil {
		return nil, fmt.Errorf("%w: run `modprobe rdma_ucm`", made("open the connection manager", channel, err))
	}
	i := &ID{channel: channel}
	result, err := C.dl_rdma_create_id(channel, &i.id, nil, C.RDMA_PS_TCP)
	err = succeeded("rdma_create_id", result, err)
	if err != nil {
		i.Close()
		return nil, err
	}
	return i, nil
}

// Close frees the id. One that has a queue pair is closed with that instead.
func (i *ID) Close() {
	if i.id != nil {
		C.dl_rdma_destroy_id(i.id)
	}
	if i.channel != nil {
		C.dl_rdma_destroy_event_channel(i.channel)
	}
	*i = ID{}
}

func socketAddress(at netip.AddrPort) *C.struct_sockaddr {
	port := bits.ReverseBytes16(at.Port())
	if at.Addr().Is4() {
		return (*C.struct_sockaddr)(unsafe.Pointer(&unix.RawSockaddrInet4{Family: unix.AF_INET, Port: port, Addr: at.Addr().As4()}))
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(&unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: port, Addr: at.Addr().As16()}))
}

// expect waits for the next event, which must be of that kind, and gives its id and private data.
func (i *ID) expect(ctx context.Context, kind uint32) (*C.struct_rdma_cm_id, []byte, error) {
	signal, err := newSignal(i.channel.fd)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = signal.Close() }()
	defer context.AfterFunc(ctx, func() { _ = signal.SetDeadline(time.Now()) })()
	var event *C.struct_rdma_cm_event
	if signal.await(func() bool { return C.dl_rdma_get_cm_event(i.channel, &event) == 0 }) != nil {
		return nil, nil, fmt.Errorf("waiting for %s: %w", C.GoString(C.dl_rdma_event_str(kind)), context.Cause(ctx))
	}
	defer C.dl_rdma_ack_cm_event(event)
	if event.event != kind {
		name := C.GoString(C.dl_rdma_event_str(event.event))
		if event.status < 0 {
			return nil, nil, fmt.Errorf("%s: %w", name, syscall.Errno(-event.status))
		}
		return nil, nil, fmt.Errorf("%s, status %d", name, event.status)
	}
	parameters := (*C.struct_rdma_conn_param)(unsafe.Pointer(&event.param))
	return event.id, C.GoBytes(parameters.private_data, C.int(parameters.private_data_len)), nil
}

// Token proves that a request to connect comes from the peer that was told it.
type Token [16]byte

// Listen opens a port for one connection.
func Listen(address netip.Addr) (*ID, netip.AddrPort, error) {
	i, err := newID()
	if err != nil {
		return nil, netip.AddrPort{}, err
	}
	result, err := C.dl_rdma_bind_addr(i.id, socketAddress(netip.AddrPortFrom(address, 0)))
	if result == 0 {
		result, err = C.dl_rdma_listen(i.id, 8)
	}
	err = succeeded("listen at "+address.String(), result, err)
	if err != nil {
		i.Close()
		return nil, netip.AddrPort{}, err
	}
	return i, netip.AddrPortFrom(address, bits.ReverseBytes16(uint16(C.dl_rdma_get_src_port(i.id)))), nil
}

// Await turns a listener into the id of the first request that has the token.
func (i *ID) Await(ctx context.Context, token Token) error {
	for {
		request, data, err := i.expect(ctx, C.RDMA_CM_EVENT_CONNECT_REQUEST)
		if err != nil {
			return err
		}
		if len(data) >= len(token) && subtle.ConstantTimeCompare(data[:len(token)], token[:]) == 1 {
			C.dl_rdma_destroy_id(i.id)
			i.id = request
			return nil
		}
		C.dl_rdma_destroy_id(request) // which rejects it
	}
}

// Resolve finds the route from one address to a listener.
func Resolve(ctx context.Context, from netip.Addr, to netip.AddrPort) (*ID, error) {
	const milliseconds = 2000
	i, err := newID()
	if err != nil {
		return nil, err
	}
	result, err := C.dl_rdma_resolve_addr(i.id, socketAddress(netip.AddrPortFrom(from, 0)), socketAddress(to), milliseconds)
	err = succeeded("rdma_resolve_addr", result, err)
	if err == nil {
		_, _, err = i.expect(ctx, C.RDMA_CM_EVENT_ADDR_RESOLVED)
	}
	if err == nil {
		result, err = C.dl_rdma_resolve_route(i.id, milliseconds)
		err = succeeded("rdma_resolve_route", result, err)
	}
	if err == nil {
		_, _, err = i.expect(ctx, C.RDMA_CM_EVENT_ROUTE_RESOLVED)
	}
	if err != nil {
		i.Close()
		return nil, fmt.Errorf("no route from %s to %s: %w", from, to.Addr(), err)
	}
	return i, nil
}

// NewQueuePair makes the id's queue pair, which takes the id over.
func (i *ID) NewQueuePair(d *Domain, shape Shape) (*QueuePair, error) {
	if i.id.verbs != d.device.context {
		return nil, errors.New("the route leads through another device")
	}
	timeout := C.uint8_t(ackTimeout) // iWARP has none, and refuses it
	C.dl_rdma_set_option(i.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_ACK_TIMEOUT, unsafe.Pointer(&timeout), 1)
	q, err := d.makeQueuePair(shape, func(attributes *C.struct_ibv_qp_init_attr) (*C.struct_ibv_qp, error) {
		_, err := C.dl_rdma_create_qp(i.id, d.pd, attributes)
		return i.id.qp, err
	})
	if err == nil {
		q.id = new(*i)
		*i = ID{}
	}
	return q, err
}

// Establish connects a queue pair that came from an ID. The initiator gives the token.
func (q *QueuePair) Establish(ctx context.Context, reads int, token *Token) error {
	parameters := C.struct_rdma_conn_param{retry_count: retries, rnr_retry_count: forever}
	var result C.int
	var err error
	if token == nil {
		parameters.responder_resources = C.uint8_t(reads)
		result, err = C.dl_rdma_accept(q.id.id, &parameters)
	} else {
		parameters.initiator_depth, parameters.private_data, parameters.private_data_len = C.uint8_t(reads), C.CBytes(token[:]), C.uint8_t(len(token))
		defer C.free(parameters.private_data)
		result, err = C.dl_rdma_connect(q.id.id, &parameters)
	}
	err = succeeded("connect", result, err)
	if err == nil {
		_, _, err = q.id.expect(ctx, C.RDMA_CM_EVENT_ESTABLISHED)
	}
	if err == nil { // the manager sets 655 ms; iWARP has no such timer, and refuses
		C.dl_ibv_modify_qp(q.qp, &C.struct_ibv_qp_attr{min_rnr_timer: notReadyDelay}, C.IBV_QP_MIN_RNR_TIMER)
	}
	return err
}
