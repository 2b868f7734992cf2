package keyxchg

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"shmemfs/internal/accept"
	"shmemfs/internal/block"
	"shmemfs/keyxchg/rpc"
)

// Board is a launcher's store of short texts. It is trusted not to alter them, but not to keep them secret.
type Board interface {
	Put(name, value string) error
	// Fence returns once every rank has called it, and makes what they put visible.
	Fence() error
	Get(rank int, name string) (string, error)
}

// Introduction is what a launcher's ranks need to become one job.
type Introduction struct {
	Job        string
	Rendezvous Rendezvous
	Key        Key
}

// SparePorts is how many more ports a launcher's job may try.
const SparePorts = 7

// Introduce has every rank of a launcher agree on a new job. Only public keys and
// addresses go on the board. Rank 0 hands the job key to the holders of those keys, over TLS.
func Introduce(board Board, rank, size int, listen string, timeout time.Duration) (Introduction, error) {
	me, err := NewKey().Identity()
	if err != nil {
		return Introduction{}, err
	}
	host, err := NodeIdentity()
	if err == nil {
		err = board.Put("card", hex.EncodeToString(me.public)+"-"+hex.EncodeToString([]byte(host)))
	}
	if err == nil {
		err = board.Fence()
	}
	if err != nil {
		return Introduction{}, err
	}
	if rank == 0 {
		return handOut(board, me, size, host, listen, timeout)
	}
	return pickUp(board, me, timeout)
}

// NodeIdentity is the same for processes that can pass each other descriptors.
func NodeIdentity() (string, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", err
	}
	network, err := os.Readlink("/proc/self/ns/net")
	return fmt.Sprintf("%s %s %d", strings.TrimSpace(string(boot)), network, os.Geteuid()), err
}

// trustRank reads a rank's card, and returns its host.
func trustRank(board Board, me *Identity, rank int) (string, error) {
	card, err := board.Get(rank, "card")
	if err != nil {
		return "", err
	}
	keyText, hostText, _ := strings.Cut(card, "-")
	key, keyErr := hex.DecodeString(keyText)
	host, hostErr := hex.DecodeString(hostText)
	if keyErr != nil || hostErr != nil {
		return "", fmt.Errorf("rank %d published %q, which is not a shmemfs key", rank, card)
	}
	me.trusted[string(key)] = true
	return string(host), nil
}

type handout struct {
	Key     string
	OneHost bool
}

func jobName(root *Identity) string { return fmt.Sprintf("run-%.8x", []byte(root.public)) }

func handOut(board Board, me *Identity, size int, host, listen string, timeout time.Duration) (Introduction, error) {
	oneHost := true
	for rank := 1; rank < size; rank++ {
		theirs, err := trustRank(board, me, rank)
		if err != nil {
			return Introduction{}, err
		}
		oneHost = oneHost && theirs == host
	}
	if oneHost {
		listen = loopback
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(listen, "0"))
	if err != nil {
		return Introduction{}, err
	}
	at := listener.Addr().(*net.TCPAddr)
	in := Introduction{Job: jobName(me), Key: NewKey()}
	if !oneHost {
		in.Rendezvous = Rendezvous{Host: loopback, Port: at.Port, Spare: SparePorts}
	}

	ctx, stop := context.WithCancel(context.Background())
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		accept.Each(ctx, listener, func(socket net.Conn) {
			defer func() { _ = socket.Close() }()
			defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
			_ = socket.SetDeadline(time.Now().Add(timeout))
			_ = rpc.Send(me.Server(socket), handout{in.Key.Reveal(), oneHost}) // sent only after the handshake
		})
	}()
	defer func() {
		stop()
		<-closed
	}()
	addresses, err := ownAddresses(at.AddrPort().Addr().Unmap())
	if err == nil {
		err = board.Put("desk", strings.Join(append([]string{in.Job, strconv.Itoa(at.Port)}, addresses...), ","))
	}
	if err == nil {
		err = errors.Join(board.Fence(), board.Fence())
	}
	return in, err
}

// ownAddresses lists where a listener may be reached, likeliest first.
func ownAddresses(bound netip.Addr) ([]string, error) {
	if !bound.IsUnspecified() {
		return []string{bound.String()}, nil
	}
	all, err := net.InterfaceAddrs()
	var found []netip.Addr
	for _, address := range all {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
			found = append(found, prefix.Addr())
		}
	}
	slices.SortStableFunc(found, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	const room = 440 // launchers take values of 512 bytes
	texts := []string{loopback}
	for _, address := range found {
		if longer := append(texts, address.String()); len(strings.Join(longer, ",")) < room {
			texts = longer
		}
	}
	return texts, err
}

func pickUp(board Board, me *Identity, timeout time.Duration) (Introduction, error) {
	_, err := trustRank(board, me, 0)
	if err == nil {
		err = board.Fence()
	}
	if err != nil {
		return Introduction{}, err
	}
	desk, err := board.Get(0, "desk")
	fields := strings.Split(desk, ",")
	if err != nil || len(fields) < 3 {
		return Introduction{}, errors.Join(err, fmt.Errorf("rank 0 published %q, which is not its address", desk))
	}
	port, _ := strconv.Atoi(fields[1])
	host, got, err := firstToAnswer(me, fields[2:], fields[1], timeout)
	if err != nil {
		return Introduction{}, err
	}
	key, ok := ParseKey(got.Key)
	if !ok {
		return Introduction{}, errors.New("rank 0 sent no key")
	}
	in := Introduction{Job: fields[0], Key: key}
	if !got.OneHost {
		in.Rendezvous = Rendezvous{Host: host, Port: port, Spare: SparePorts}
	}
	return in, board.Fence()
}

// firstToAnswer tries the addresses a little apart. One that leads to another host, as
// docker0's does, fails the handshake.
func firstToAnswer(me *Identity, hosts []string, port string, timeout time.Duration) (string, handout, error) {
	type answer struct {
		host string
		handout
		err error
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	answers := make(chan answer, len(hosts))
	for i, host := range hosts {
		go func() {
			_ = block.For(ctx, time.Duration(i)*25*time.Millisecond)
			a := answer{host: host}
			var socket net.Conn
			socket, a.err = new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(host, port))
			if a.err == nil {
				context.AfterFunc(ctx, func() { _ = socket.Close() })
				a.handout, a.err = rpc.Receive[handout](me.Client(socket))
			}
			answers <- a
		}()
	}
	var problems error
	for range hosts {
		a := <-answers
		if a.err == nil {
			return a.host, a.handout, nil
		}
		problems = errors.Join(problems, a.err)
	}
	return "", handout{}, fmt.Errorf("none of rank 0's addresses leads to it; check the firewall, or set listen=:\n%w", problems)
}
