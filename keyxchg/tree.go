package keyxchg

const fanOut = 4

// Parent returns the PE directly above any but PE 0.
func Parent(pe int) int { return (pe - 1) / fanOut }

// Children returns the PEs directly below pe in the job's tree, whose root is PE 0.
func Children(pe, npes int) (children []int) {
	for child := fanOut*pe + 1; child <= fanOut*pe+fanOut && child < npes; child++ {
		children = append(children, child)
	}
	return children
}
