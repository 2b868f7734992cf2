//go:build !cgo

package launcher

import "errors"

func openPMIx() (Board, error) {
	return nil, errors.New("this shmemfs was built without PMIx (CGO_ENABLED=0): use `srun --mpi=pmi2` or MPICH's mpiexec")
}
