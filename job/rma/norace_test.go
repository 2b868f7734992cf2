//go:build !race

package rma_test

const allocationSlack = 0
