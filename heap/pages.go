package heap

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// NewReserved makes a segment of the host's reserved huge pages.
func NewReserved(name string, size int64, inbox *Inbox) (*Segment, error) {
	page, free := ReservedPages()
	if page == 0 {
		return nil, errors.New("this kernel has no reserved huge pages: try hugepages=transparent")
	}
	file, err := newMemfd(name, roundUp(size, page), unix.MFD_HUGETLB)
	if err != nil {
		return nil, err
	}
	s, err := Map(file, size, inbox)
	if need := roundUp(size, page) / page; errors.Is(err, unix.ENOMEM) {
		return nil, fmt.Errorf("the heap needs %d huge pages of %d KiB and %d are free: add %d to `sysctl vm.nr_hugepages`", need, page>>10, free, need-free)
	}
	return s, err
}

// ReservedPages returns the size of the host's reserved huge pages, and how many are free.
func ReservedPages() (size, free int64) {
	info, _ := os.ReadFile("/proc/meminfo")
	return numberAfter(string(info), "Hugepagesize") << 10, numberAfter(string(info), "HugePages_Free") - numberAfter(string(info), "HugePages_Rsvd")
}

// numberAfter reads the first "name: number" in text, or gives 0.
func numberAfter(text, name string) int64 {
	match := regexp.MustCompile(`(?m)^` + name + `: +(\d+)`).FindStringSubmatch(text)
	if match == nil {
		return 0
	}
	n, _ := strconv.ParseInt(match[1], 10, 64)
	return n
}

// transparentPage is the size of a transparent huge page, or of an ordinary one if the kernel has none.
var transparentPage = sync.OnceValue(func() int64 {
	text, _ := os.ReadFile("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
	size, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return max(size, pageSize)
})

// TransparentCure says how to allow transparent huge pages for segments.
const TransparentCure = "as root, run `echo advise > /sys/kernel/mm/transparent_hugepage/shmem_enabled`"

// MakeTransparent fills a new segment with transparent huge pages. It fails if it gets none.
func (s *Segment) MakeTransparent() error {
	err := unix.Madvise(s.mapping, unix.MADV_HUGEPAGE)
	// Since Linux 6.1, collapsing makes them even where the settings say never. It needs a page to start from.
	for off, page := int64(0), transparentPage(); err == nil && off+page <= s.Size(); off += page {
		s.Populate(off, pageSize)
		_ = unix.Madvise(s.mem[off:][:page], unix.MADV_COLLAPSE)
	}
	s.Populate(0, s.Size())
	if err != nil || s.HugeBytes() == 0 {
		return fmt.Errorf("the kernel gave no transparent huge pages for %d bytes: %s, and use a size of 2m or more", s.Size(), TransparentCure)
	}
	return nil
}

// HugeBytes is how much of the segment is in huge pages now.
func (s *Segment) HugeBytes() int64 {
	maps, _ := os.ReadFile("/proc/self/smaps")
	_, mine, _ := strings.Cut("\n"+string(maps), fmt.Sprintf("\n%08x-", address(s.mapping)))
	if numberAfter(mine, "KernelPageSize")<<10 > pageSize {
		return s.Size()
	}
	return numberAfter(mine, "ShmemPmdMapped") << 10
}
