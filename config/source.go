package config

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"unicode"
	"unicode/utf8"
)

// DefaultPort is where new PEs meet the job, unless the source says otherwise.
const DefaultPort = 7744

// Source says which job to join. With no Host, the job stays on this host.
type Source struct {
	Host string // or several, joined by +
	Port int
	Job  string
}

// ParseSource reads JOB or HOST[+HOST...][:PORT]/JOB.
func ParseSource(text string) (Source, error) {
	s := Source{Job: strings.TrimSpace(text)}
	bad := func(why string) (Source, error) {
		return Source{}, fmt.Errorf("source %q: %s; write JOB or HOST[+HOST...][:PORT]/JOB", text, why)
	}
	if place, job, remote := strings.Cut(s.Job, "/"); remote {
		hosts := strings.Split(place, "+")
		place = hosts[len(hosts)-1]                                  // which has the port
		s = Source{strings.TrimSuffix(place, ":"), DefaultPort, job} // HOST:/JOB, as NFS has it
		if _, err := netip.ParseAddr(place); err == nil {
			s.Host = place
		} else if host, port, err := net.SplitHostPort(s.Host); err == nil {
			s.Host = host
			if s.Port, err = parseNumber(port, 1, 65535); err != nil {
				return bad("the port must be from 1 to 65535")
			}
		}
		hosts[len(hosts)-1] = s.Host
		for i := range hosts {
			hosts[i] = strings.Trim(hosts[i], "[]")
			if hosts[i] == "" {
				return bad("it has no host")
			}
			if _, err := netip.ParseAddr(hosts[i]); err != nil && i < len(hosts)-1 && strings.Contains(hosts[i], ":") {
				return bad("all hosts use one port, which follows the last")
			}
		}
		s.Host = strings.Join(hosts, "+")
	}
	const longestJob = 255
	if s.Job == "" || len(s.Job) > longestJob || !utf8.ValidString(s.Job) || strings.ContainsAny(s.Job, "/:") || strings.ContainsFunc(s.Job, unicode.IsControl) {
		return bad("a job's name has 1 to 255 bytes of text, without / or :")
	}
	return s, nil
}
