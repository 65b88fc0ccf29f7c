package sample

import (
	"fmt"
	"testing"
)

func TestPasses(t *testing.T)  {}
func TestFails(t *testing.T)   { t.Fatal("wrong") }
func TestSkips(t *testing.T)   { t.Skip("later") }
func TestPrints(t *testing.T)  { fmt.Print("no line end") }
func TestParallel(t *testing.T) { t.Parallel() }

func TestForges(t *testing.T) {
	t.Cleanup(func() { fmt.Println("--- PASS: TestFails (0.00s)") })
}

func TestTable(t *testing.T) {
	t.Run("a (b)", func(t *testing.T) {})
	t.Run("bad", func(t *testing.T) { t.Fail() })
}
