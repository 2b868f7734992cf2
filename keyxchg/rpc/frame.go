// Package rpc carries the calls that PEs make to each other about everything
// but data: concurrent, cancellable, failing with an errno, and watched by heartbeats.
package rpc

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"
)

// LargestMessage bounds the JSON of one message, and so what a peer can make us allocate.
const LargestMessage = 4 << 20

// LargestState bounds a message that may carry the whole of the job's replicated state.
const LargestState = 128 << 20

// Send writes one message: its length, then its JSON.
func Send[T any](w io.Writer, message T) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	_, err = w.Write(append(binary.LittleEndian.AppendUint32(make([]byte, 0, 4+len(body)), uint32(len(body))), body...))
	return err
}

// Receive reads one message, and no byte beyond it.
func Receive[T any](r io.Reader) (T, error) { return ReceiveUpTo[T](r, LargestMessage) }

// ReceiveUpTo is Receive with another limit on the message's length.
func ReceiveUpTo[T any](r io.Reader, limit uint32) (message T, err error) {
	var length uint32
	if err := binary.Read(r, binary.LittleEndian, &length); err != nil {
		return message, err
	}
	if length > limit {
		return message, fmt.Errorf("a message of %d bytes is over the limit of %d", length, limit)
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(r, body); err != nil {
		return message, err
	}
	return message, json.Unmarshal(body, &message)
}

// frame is a call, a cancellation or a reply. With an ID of 0 it is a heartbeat, or its echo.
type frame struct {
	ID      uint64          `json:",omitempty"`
	Method  string          `json:",omitempty"`
	Cancel  bool            `json:",omitempty"`
	Body    json.RawMessage `json:",omitempty"`
	Errno   syscall.Errno   `json:",omitempty"`
	Message string          `json:",omitempty"`
}

// channel is a connection that may be silent for no longer than timeout.
type channel struct {
	conn    net.Conn
	timeout time.Duration
	sending sync.Mutex
}

// send closes the connection on failure, which the receiving loop then reports.
func (c *channel) send(f frame) {
	c.sending.Lock()
	defer c.sending.Unlock()
	if c.conn.SetWriteDeadline(time.Now().Add(c.timeout)) != nil || Send(c.conn, f) != nil {
		_ = c.conn.Close()
	}
}

func (c *channel) receive() (frame, error) {
	if err := c.conn.SetReadDeadline(time.Now().Add(c.timeout)); err != nil {
		return frame{}, err
	}
	return Receive[frame](c.conn)
}
