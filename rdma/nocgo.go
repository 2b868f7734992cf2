//go:build !cgo

package rdma

import (
	"errors"

	"shmemfs/transport"
)

var errNoCgo = errors.New("this shmemfs was built without verbs (CGO_ENABLED=0)")

// Discover fails in this build.
func Discover() ([]Port, error) { return nil, errNoCgo }

// New fails in this build.
func New(Options) (transport.Transport, error) { return nil, errNoCgo }
