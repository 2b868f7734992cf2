package launcher

import (
	"io"
	"strings"
	"testing"
)

func TestTheInnermostLauncherWins(t *testing.T) {
	const (
		batch = "SLURM_JOB_ID=5 SLURM_PROCID=0 SLURM_NTASKS=8 "
		step  = "SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=r[3-4]n[08-10,12],x "
		torch = "RANK=5 WORLD_SIZE=8 MASTER_ADDR=m "
		pmi   = "PMI_FD=6 PMI_RANK=3 PMI_SIZE=4 "
		pmix  = "PMIX_RANK=2 "
	)
	for _, c := range []struct {
		lineage    []string // this process first
		name, root string
		rank       int
	}{
		{[]string{batch}, "", "", 0},
		{[]string{batch + "SLURM_STEP_ID=4294967290"}, "", "", 0},
		{[]string{step}, "Slurm", "r3n08", 1},
		{[]string{step + "SLURM_STEP_NUM_NODES=1"}, "Slurm", "", 1},
		{[]string{step + pmi}, "PMI", "", 3},
		{[]string{step + pmix + torch, step + pmix}, "torchrun", "m", 5},
		{[]string{step + pmi + pmix, step + pmi}, "PMIx", "", 2},
		{[]string{torch + step, torch + step, torch}, "Slurm", "r3n08", 1},
		{[]string{"RANK=1 WORLD_SIZE=2"}, "", "", 0},
		{[]string{"JOB_COMPLETION_INDEX=4"}, "Kubernetes", "", 4},
	} {
		var line []Env
		for _, text := range c.lineage {
			line = append(line, parseEnv(strings.Fields(text)))
		}
		got, _ := detect(line[0], func() []Env { return line[1:] })
		if got.Launcher != c.name || got.Rank != c.rank || got.Root != c.root {
			t.Errorf("%q: got %+v", c.lineage, got)
		}
	}
}

type script struct{ io.Reader }

func (script) Write(p []byte) (int, error) { return len(p), nil }
func (script) Close() error                { return nil }

func FuzzPMI(f *testing.F) {
	const start = "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=k\n"
	f.Add(start + "rc=0 cmd=get_result msg=success value=v\n")
	f.Add(start + "cmd=get_result rc=-1 msg=key not found\n")
	f.Add("cmd=\n")
	f.Fuzz(func(t *testing.T, replies string) {
		board, err := openPMI(script{strings.NewReader(replies)}, 0, 2)
		if err != nil {
			return
		}
		if value, err := board.Get(1, "card"); err == nil && (!strings.Contains(replies, "cmd=get_result") || !strings.Contains(replies, value)) {
			t.Errorf("got %q from %q", value, replies)
		}
	})
}
