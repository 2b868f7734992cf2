package main

import (
	"go/build"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const root = "../.."

// documentedPackages reads the table of docs/development.md, from top to bottom.
func documentedPackages(t *testing.T) (names []string) {
	page, err := os.ReadFile(root + "/docs/development.md")
	if err != nil {
		t.Fatal(err)
	}
	table, _, _ := strings.Cut(string(page), "## Terms")
	for _, row := range regexp.MustCompile("(?m)^\\| `([^|]*)` \\|").FindAllStringSubmatch(table, -1) {
		names = append(names, strings.Split(row[1], "`, `")...)
	}
	return names
}

func TestImportsGoDownTheDocumentedTable(t *testing.T) {
	layers, found := documentedPackages(t), 0
	err := filepath.WalkDir(root, func(dir string, _ fs.DirEntry, err error) error {
		if sources, _ := filepath.Glob(dir + "/*.go"); err != nil || len(sources) == 0 {
			return err
		}
		p, err := build.ImportDir(dir, 0)
		name := strings.TrimPrefix(dir, root+"/")
		place := slices.Index(layers, name)
		if place < 0 {
			t.Errorf("docs/development.md does not list %s", name)
		}
		for _, path := range p.Imports {
			imported, ours := strings.CutPrefix(path, "shmemfs/")
			if ours && (slices.Index(layers, imported) < place || strings.HasPrefix(name, "internal/")) {
				t.Errorf("%s may not import %s", name, imported)
			}
		}
		found++
		return err
	})
	if err != nil || found != len(layers) {
		t.Errorf("found %d packages, and the table has %d: %v", found, len(layers), err)
	}
}
