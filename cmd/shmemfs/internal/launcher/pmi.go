package launcher

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
)

// pmi speaks PMI-1: one line of KEY=VALUE fields each way.
type pmi struct {
	socket     io.ReadWriteCloser
	lines      *bufio.Scanner
	rank, size int
	space      string
}

func openPMI(socket io.ReadWriteCloser, rank, size int) (Board, error) {
	p := &pmi{socket: socket, lines: bufio.NewScanner(socket), rank: rank, size: size}
	if _, err := p.call("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init"); err != nil {
		return nil, fmt.Errorf("%w; PMI serves one program for each task, so start `shmemfs run` from the launcher itself", err)
	}
	reply, err := p.call("cmd=get_my_kvsname", "my_kvsname")
	p.space = reply["kvsname"]
	return p, err
}

func (p *pmi) call(request, answer string) (Env, error) {
	if _, err := io.WriteString(p.socket, request+"\n"); err != nil {
		return nil, fmt.Errorf("PMI: %w", err)
	}
	if !p.lines.Scan() {
		return nil, fmt.Errorf("PMI: the launcher did not answer: %w", cmp.Or(p.lines.Err(), io.EOF))
	}
	reply := parseEnv(strings.Fields(p.lines.Text()))
	if reply["cmd"] != answer || reply["rc"] != "" && reply["rc"] != "0" {
		return nil, fmt.Errorf("PMI: the launcher answered %q with %.200q", request, p.lines.Text())
	}
	return reply, nil
}

func (p *pmi) Size() int { return p.size }

func (p *pmi) Put(name, value string) error {
	_, err := p.call(fmt.Sprintf("cmd=put kvsname=%s key=shmemfs-%s-%d value=%s", p.space, name, p.rank, value), "put_result")
	return err
}

func (p *pmi) Fence() error {
	_, err := p.call("cmd=barrier_in", "barrier_out")
	return err
}

func (p *pmi) Get(rank int, name string) (string, error) {
	reply, err := p.call(fmt.Sprintf("cmd=get kvsname=%s key=shmemfs-%s-%d", p.space, name, rank), "get_result")
	return reply["value"], err
}

func (p *pmi) Close() error {
	_, err := p.call("cmd=finalize", "finalize_ack")
	return errors.Join(err, p.socket.Close())
}
