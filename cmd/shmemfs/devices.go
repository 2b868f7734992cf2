package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"shmemfs/cmd/shmemfs/internal/daemon"
	"shmemfs/config"
	"shmemfs/config/units"
	"shmemfs/rdma"
)

type listedPort struct {
	rdma.Port
	Gbps      float64 `json:"gbps"`
	Chosen    bool    `json:"chosen"`
	ChosenGID *int    `json:"chosen_gid,omitempty"`
}

func devicesCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "devices [-o OPTIONS]", Short: "List the RDMA ports, and mark the one that a mount would choose", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	config.AddHiddenFlags(cmd.Flags())
	cmd.RunE = func(*cobra.Command, []string) error {
		options, err := config.Load(cmd.Flags(), false)
		if err != nil {
			return err
		}
		ports, err := rdma.Discover()
		if err != nil {
			return err
		}
		rails, err := rdma.Choose(ports, daemon.Wishes(options, max(options.PE, 0)))
		if err != nil {
			defer warn("no port would be chosen: " + err.Error())
		}
		listed := make([]listedPort, len(ports))
		for i, port := range ports {
			listed[i] = listedPort{Port: port, Gbps: port.Gbps()}
			if rail := slices.IndexFunc(rails, func(c rdma.Choice) bool { return c.Name() == port.Name() }); rail >= 0 {
				listed[i].Chosen, listed[i].ChosenGID = true, &rails[rail].GID.Index
			}
		}
		if *asJSON {
			encoder := json.NewEncoder(os.Stdout)
			encoder.SetIndent("", "  ")
			return encoder.Encode(listed)
		} else if len(listed) > 0 {
			printPorts(listed)
		}
		return nil
	}
	return cmd
}

func printPorts(ports []listedPort) {
	mark := map[bool]string{true: "*"}
	rows := [][]string{{"", "PORT", "STATE", "LINK", "GUID", "LID", "GBIT/S", "MTU", "PKEYS", "NUMA", "REGIONS", "LARGEST"}}
	gids := [][]string{nil, {"", "PORT", "GID", "TYPE", "ADDRESS"}}
	for _, p := range ports {
		var keys []string
		for _, key := range p.PKeys {
			if key&0x7fff != 0 {
				keys = append(keys, fmt.Sprintf("%#04x", key))
			}
		}
		largest := "any"
		if p.Limits.RegionBytes < 1<<60 {
			largest = units.FormatSize(int64(p.Limits.RegionBytes))
		}
		rows = append(rows, []string{
			mark[p.Chosen], p.Name(), p.State, string(p.LinkLayer), p.GUID, fmt.Sprint(p.LID), fmt.Sprintf("%.4g", p.Gbps), strconv.Itoa(p.MTU),
			cmp.Or(strings.Join(keys, ","), "-"), strings.Replace(strconv.Itoa(p.NUMANode), "-1", "-", 1), strconv.Itoa(p.Limits.Regions), largest,
		})
		for _, gid := range p.GIDs {
			gids = append(gids, []string{mark[p.Chosen && *p.ChosenGID == gid.Index], p.Name(), strconv.Itoa(gid.Index), string(gid.Type), gid.Address.Unmap().String()})
		}
	}
	table(os.Stdout, append(rows, gids...))
}
