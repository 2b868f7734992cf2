// Package config reads a mount's options: from -o and flags, then SHMEMFS_
// variables, then the config file, then defaults.
package config

import (
	"fmt"
	"math"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"shmemfs/config/units"
)

// MostPEs bounds npes.
const MostPEs = 65536

// Unset is the value of a number that is left to be chosen.
const Unset = -1

// Options are everything that a user can choose about a mount.
type Options struct {
	PE, NPEs   int
	Size       int64
	SizeGiven  bool
	Transports []string // nil for auto
	Key        string
	Encrypt    bool
	Timeout    time.Duration
	Background bool
	Replace    bool
	Listen     string

	Device             string
	GIDIndex, PKey, SL int
	Connect            string

	Backing   string // a file
	SysV      int
	Spin      time.Duration
	HugePages string
	NUMA      string // auto, off or a node's number

	Log        string
	Debug      bool
	Metrics    string
	Foreground bool

	ReadOnly, AllowOther, NoExec bool
	UID, GID, Mode               int
}

// AllTransports are in the order that auto tries them.
var AllTransports = []string{"shm", "verbs", "tcp"}

type option struct {
	name, fallback, help string
	isSwitch             bool
	set                  func(o *Options, value string) error
}

var options = []option{
	{"pe", "", "this PE's `number` (default from the launcher, else 0)", false, number(0, MostPEs-1, func(o *Options) *int { return &o.PE })},
	{"npes", "", "the `number` of PEs (default from the launcher, else 1)", false, number(1, MostPEs, func(o *Options) *int { return &o.NPEs })},
	{"size", "256M", "the heap's `size`, unless SHMEM_SYMMETRIC_SIZE gives it", false, setSize},
	{"transport", "auto", "auto, or a `list` of shm, verbs and tcp joined by +", false, setTransports},
	{"key", "", "the key `file` (default ~/.config/shmemfs/key)", false, path(func(o *Options) *string { return &o.Key })},
	{"encrypt", "on", "encrypt TCP payloads: `on` or off", false, onOff(func(o *Options) *bool { return &o.Encrypt })},
	{"timeout", "30s", "the `time` that a silent or absent PE is waited for", false, duration(100*time.Millisecond, 1000*time.Hour, func(o *Options) *time.Duration { return &o.Timeout })},
	{"bg", "", "return at once and keep trying to join", true, onOff(func(o *Options) *bool { return &o.Background })},
	{"replace", "", "take the PEs that do not answer for dead, and re-form the job without them", true, onOff(func(o *Options) *bool { return &o.Replace })},
	{"listen", "", "the `address` to listen on (default the one that reaches SOURCE)", false, setListen},
	{"device", "", "the RDMA `port`, as mlx5_0:1; several joined by + (default the best)", false, text(func(o *Options) *string { return &o.Device })},
	{"gid_index", "", "the `index` of the GID to use", false, number(0, 255, func(o *Options) *int { return &o.GIDIndex })},
	{"pkey", "", "the partition `key`, as 0x8012", false, number(1, 0xffff, func(o *Options) *int { return &o.PKey })},
	{"sl", "", "the service `level`", false, number(0, 15, func(o *Options) *int { return &o.SL })},
	{"connect", "auto", "`auto`, or cm for the RDMA connection manager", false, oneOf(func(o *Options) *string { return &o.Connect }, "auto", "cm")},
	{"backing", "", "a `file`, or sysv:ID, to be the heap; %p is the PE's number", false, setBacking},
	{"spin", "", "the `time` to poll before sleeping (default 100us; 0 on one CPU)", false, duration(0, time.Second, func(o *Options) *time.Duration { return &o.Spin })},
	{"hugepages", "off", "the heap's huge pages: `off`, transparent or reserved", false, oneOf(func(o *Options) *string { return &o.HugePages }, "off", "transparent", "reserved")},
	{"numa", "auto", "the `node` for memory and threads: auto (the RDMA port's), off or a number", false, setNUMA},
	{"config", "", "the config `file` (default ~/.config/shmemfs/config, else /etc/shmemfs/config)", false, func(*Options, string) error { return nil }},
	{"log", "", "where to log: syslog, stderr or a `file`; %p is the PE's number", false, setLog},
	{"debug", "", "also log each request that fails", true, onOff(func(o *Options) *bool { return &o.Debug })},
	{"metrics", "", "serve Prometheus metrics at this `address`, as 127.0.0.1:9744", false, text(func(o *Options) *string { return &o.Metrics })},
	{"foreground", "", "stay in the foreground", true, onOff(func(o *Options) *bool { return &o.Foreground })},
	{"ro", "", "refuse every write", true, onOff(func(o *Options) *bool { return &o.ReadOnly })},
	{"noexec", "", "refuse executable mappings", true, onOff(func(o *Options) *bool { return &o.NoExec })},
	{"allow_other", "", "let other users in, as uid, gid and mode allow", true, onOff(func(o *Options) *bool { return &o.AllowOther })},
	{"uid", "", "the files' `user`", false, setUser},
	{"gid", "", "the files' `group`", false, setGroup},
	{"mode", "", "the files' `permissions`, in octal", false, setMode},
}

func text(field func(*Options) *string) func(*Options, string) error {
	return func(o *Options, value string) error {
		*field(o) = value
		return nil
	}
}

// path makes a name absolute, since the daemon leaves the caller's directory.
func path(field func(*Options) *string) func(*Options, string) error {
	return func(o *Options, value string) (err error) {
		if inHome, ok := strings.CutPrefix(value, "~/"); ok {
			value = filepath.Join(home(), inHome)
		}
		*field(o), err = filepath.Abs(value)
		return err
	}
}

func parseNumber(value string, least, most int) (int, error) {
	base := 10
	if digits, ok := strings.CutPrefix(strings.ToLower(value), "0x"); ok {
		value, base = digits, 16
	}
	n, err := strconv.ParseInt(value, base, 64)
	if err != nil || n < int64(least) || n > int64(most) {
		return 0, fmt.Errorf("it must be a number from %d to %d", least, most)
	}
	return int(n), nil
}

func number(least, most int, field func(*Options) *int) func(*Options, string) error {
	return func(o *Options, value string) (err error) {
		*field(o), err = parseNumber(value, least, most)
		return err
	}
}

func duration(least, most time.Duration, field func(*Options) *time.Duration) func(*Options, string) error {
	return func(o *Options, value string) (err error) {
		if *field(o), err = units.ParseDuration(value); err == nil && (*field(o) < least || *field(o) > most) {
			return fmt.Errorf("it must be from %v to %v, and a bare number is seconds", least, most)
		}
		return err
	}
}

func onOff(field func(*Options) *bool) func(*Options, string) error {
	return func(o *Options, value string) error {
		value = strings.ToLower(value)
		*field(o) = slices.Contains([]string{"on", "true", "yes", "1"}, value)
		if !*field(o) && !slices.Contains([]string{"off", "false", "no", "0"}, value) {
			return fmt.Errorf("it must be on or off")
		}
		return nil
	}
}

func oneOf(field func(*Options) *string, choices ...string) func(*Options, string) error {
	return func(o *Options, value string) error {
		*field(o) = strings.ToLower(value)
		if !slices.Contains(choices, *field(o)) {
			return fmt.Errorf("it must be one of %s", strings.Join(choices, ", "))
		}
		return nil
	}
}

func setSize(o *Options, value string) (err error) {
	o.Size, err = units.ParseSize(value)
	return err
}

func setTransports(o *Options, value string) error {
	o.Transports = nil
	if strings.EqualFold(value, "auto") {
		return nil
	}
	for name := range strings.SplitSeq(strings.ToLower(value), "+") {
		name = strings.TrimSpace(name)
		if !slices.Contains(AllTransports, name) {
			return fmt.Errorf("it must be auto, or some of %s joined by +", strings.Join(AllTransports, ", "))
		} else if !slices.Contains(o.Transports, name) {
			o.Transports = append(o.Transports, name)
		}
	}
	return nil
}

func setListen(o *Options, value string) error {
	o.Listen = strings.Trim(value, "[]")
	if strings.Count(value, ":") == 1 {
		return fmt.Errorf("it is an address with no port; the job's port goes in SOURCE, as in HOST:PORT/JOB")
	}
	return nil
}

func setBacking(o *Options, value string) (err error) {
	if id, ok := strings.CutPrefix(strings.ToLower(value), "sysv:"); ok {
		o.SysV, err = parseNumber(id, 0, math.MaxInt32)
		return err
	}
	return path(func(o *Options) *string { return &o.Backing })(o, value)
}

func setNUMA(o *Options, value string) error {
	o.NUMA = strings.ToLower(value)
	if o.NUMA == "auto" || o.NUMA == "off" {
		return nil
	}
	node, err := parseNumber(value, 0, 1023)
	if err != nil {
		return fmt.Errorf("it must be auto, off or a node's number")
	}
	o.NUMA = strconv.Itoa(node)
	return nil
}

func setLog(o *Options, value string) error {
	o.Log = strings.ToLower(value)
	if o.Log == "syslog" || o.Log == "stderr" {
		return nil
	}
	return path(func(o *Options) *string { return &o.Log })(o, value)
}

func setUser(o *Options, value string) (err error) {
	if found, err := user.Lookup(value); err == nil {
		value = found.Uid
	}
	if o.UID, err = parseNumber(value, 0, math.MaxUint32-1); err != nil {
		return fmt.Errorf("it must be a user's name or number")
	}
	return nil
}

func setGroup(o *Options, value string) (err error) {
	if found, err := user.LookupGroup(value); err == nil {
		value = found.Gid
	}
	if o.GID, err = parseNumber(value, 0, math.MaxUint32-1); err != nil {
		return fmt.Errorf("it must be a group's name or number")
	}
	return nil
}

func setMode(o *Options, value string) error {
	mode, err := strconv.ParseUint(value, 8, 9)
	if err != nil {
		return fmt.Errorf("it must be octal permissions such as 660")
	}
	o.Mode = int(mode) &^ 0o111
	return nil
}
