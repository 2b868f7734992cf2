package config

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
)

func load(t testing.TB, args ...string) (Options, error) {
	flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
	AddFlags(flags)
	if err := flags.Parse(args); err != nil {
		t.Fatal(err)
	}
	return Load(flags, false)
}

func TestDefaults(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	o, err := load(t, "-o", "rw,defaults,noatime,_netdev,x-systemd.automount,user=me")
	if err != nil || !reflect.DeepEqual(o, Defaults()) || o.Size != 256<<20 || o.Timeout != 30*time.Second || !o.Encrypt {
		t.Errorf("got %+v, %v", o, err)
	}
}

func TestEveryWayOfWritingOptionsAgrees(t *testing.T) {
	want, err := load(t, "-o", "size=1g,encrypt=off,pkey=0x8012,allow_other,transport=shm+tcp,timeout=90s")
	if err != nil || want.Size != 1<<30 || want.Encrypt || want.PKey != 0x8012 || !want.AllowOther || len(want.Transports) != 2 {
		t.Fatalf("got %+v, %v", want, err)
	}
	plain := "size=1g\nencrypt=off\npkey=0x8012\nallow_other=on\ntransport=shm+tcp\ntimeout=90\n"
	ways := [][]string{
		{"-o", " SIZE = 1 GiB ,Encrypt=No,,", "-o", "pkey=32786,allow-other=yes,transport=SHM + tcp,timeout=1m30s"},
		{"--size=1G", "--encrypt", "off", "--pkey=0X8012", "--allow-other", "--transport=shm+tcp", "--timeout=90"},
	}
	for name, text := range map[string]string{
		"plain": plain, "crlf": strings.ReplaceAll(plain, "\n", "\r\n"), "bom": "\uFEFF" + plain, "unended": strings.TrimSpace(plain),
		"spaced": "# a comment\n\n" + strings.ToUpper(strings.ReplaceAll(plain, "=", " = ")),
		"a.yaml": "\uFEFF" + strings.NewReplacer("=", ": ", "\n", "\r\n").Replace(plain),
		"a.toml": "size = '1g'\r\nencrypt = false\r\npkey = 0x8012\r\nallow_other = true\r\ntransport = 'shm+tcp'\r\ntimeout = 90",
		"a.json": `{"size": 1073741824, "encrypt": false, "pkey": "0x8012", "allow_other": true, "transport": "shm+tcp", "timeout": 90}`,
	} {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		ways = append(ways, []string{"--config", path})
	}
	for _, args := range ways {
		if got, err := load(t, args...); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%v: got %+v, %v", args, got, err)
		}
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	for list, want := range map[string]string{
		"size": "size needs a value", "size=big": "size=big", "size=-1": "size=-1", "pe=x": "pe=x", "npes=0": "from 1 to 65536",
		"timeout=0": "from 100ms", "spin=100": "a bare number is seconds", "encrypt=maybe": "on or off", "timout=1": `"timeout"`,
		"listen=a:1": "no port", "mode=999": "octal", "hugepages=reserved,backing=x": "hugetlbfs", "config=/no/such": "/no/such",
	} {
		if _, err := load(t, "-o", list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q in it", list, err, want)
		}
	}
}

func TestSources(t *testing.T) {
	for text, want := range map[string]Source{
		"demo": {Job: "demo"}, "n0/demo": {"n0", 7744, "demo"}, "n0:/demo": {"n0", 7744, "demo"}, "n0:9/a b": {"n0", 9, "a b"},
		"[::1]:9/j": {"::1", 9, "j"}, "[::1]/j": {"::1", 7744, "j"}, "fd00::/j": {"fd00::", 7744, "j"},
		"n0+n1+n2/j": {"n0+n1+n2", 7744, "j"}, "[::1]+n1:9/j": {"::1+n1", 9, "j"}, "n0+/j": {}, "+n0/j": {}, "n0:9+n1:9/j": {},
		"": {}, "/j": {}, "n0/": {}, "n0:0/j": {}, "n0:7744": {}, "a/b/c": {},
	} {
		if got, err := ParseSource(text); got != want || (err == nil) != (want.Job != "") {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
}

func FuzzOptions(f *testing.F) {
	for _, seed := range []string{"pe=1,npes=2", "size=.5m,ro", "transport=+", "=,=", "backing=sysv:0x10", "gid=0,mode=7777"} {
		f.Add(seed, "host:1/job")
	}
	f.Fuzz(func(t *testing.T, list, source string) {
		if s, err := ParseSource(source); err == nil && (s.Job == "" || s.Host != "" && s.Port == 0) {
			t.Errorf("%q gave %+v", source, s)
		}
		if strings.Contains(strings.ToLower(list), "config") { // it would open any file
			return
		}
		if o, err := load(t, "--options="+list); err == nil && (o.Size < 0 || o.Timeout <= 0 || o.NPEs == 0 || o.NPEs > MostPEs) {
			t.Errorf("%q gave %+v", list, o)
		}
	})
}
