package snapshot

import (
	"bytes"
	"flag"
	"maps"
	"os"
	"slices"
	"strconv"
	"testing"

	"pgregory.net/rapid"

	"github.com/torpor/torpor/snapshot/frames"
)

// A machine is the store's view of a sandbox: where it started, and what it has
// written since.
type machine struct {
	head  ID
	dirty []func(*change)
	owner string
}

type world struct {
	store, other *Store
	machines     []*machine
	models       map[ID]model // of every snapshot that was ever made
	listed       []ID
	owners       int
}

var spaceSizes = map[string]int64{"ram": 300 * PageSize, "disk": tib, "kernel": 5*PageSize + 17}

func (w *world) machine(t *rapid.T) *machine { return rapid.SampledFrom(w.machines).Draw(t, "machine") }

func (w *world) pick(t *rapid.T) int {
	return rapid.IntRange(0, len(w.listed)-1).Draw(t, "snapshot")
}

// span draws pages near the edges of map nodes, where mistakes live.
func span(t *rapid.T) (space string, first, n int64) {
	space = rapid.SampledFrom([]string{"ram", "disk", "kernel"}).Draw(t, "space")
	pages := frames.Pages(spaceSizes[space])
	first = rapid.SampledFrom([]int64{0, 50, 120, 280, 4080, 1<<24 - 9, 1<<28 - 30}).Draw(t, "near")
	first = (first + rapid.Int64Range(0, 29).Draw(t, "offset")) % pages
	return space, first, rapid.Int64Range(1, min(40, pages-first)).Draw(t, "pages")
}

func (w *world) write(t *rapid.T) {
	space, first, n := span(t)
	// Few seeds, so that pages often equal each other and their parent's.
	seeds := rapid.SliceOfN(rapid.Uint64Range(0, 60), int(n), int(n)).Draw(t, "seeds")
	m := w.machine(t)
	m.dirty = append(m.dirty, func(c *change) { c.write(space, first, seeds...) })
}

func (w *world) zero(t *rapid.T) {
	space, first, n := span(t)
	if rapid.Bool().Draw(t, "to the end") {
		n = frames.Pages(spaceSizes[space]) - first
	}
	m := w.machine(t)
	m.dirty = append(m.dirty, func(c *change) { c.zero(space, first, n) })
}

func (w *world) reset(t *rapid.T) {
	space, _, _ := span(t)
	m := w.machine(t)
	m.dirty = append(m.dirty, func(c *change) { c.reset(space, spaceSizes[space]) })
}

func (w *world) commit(t *rapid.T, m *machine, meta Meta) {
	c := begin(t, w.store, m.head, w.models[m.head])
	for _, step := range m.dirty {
		step(c)
	}
	meta.Owner = m.owner
	info, content := c.commit(t, meta)
	check(t, w.store.CarryRAM(t.Context(), Carry{To: info.ID, From: []ID{m.head}, Create: meta.Sleep}))
	check(t, w.store.DropSleeps(t.Context(), info.ID, m.head))
	*m, w.models[info.ID] = machine{head: info.ID, owner: m.owner}, content
	if !info.Unlisted {
		w.listed = append(w.listed, info.ID)
	}
}

func (w *world) snapshot(t *rapid.T) {
	m := w.machine(t)
	w.commit(t, m, Meta{Base: rapid.IntRange(0, 7).Draw(t, "base") == 7})
	check(t, compare(w.store, m.head, w.models[m.head]))
	checkMapped(t, w.store, m.head, w.models[m.head])
}

// age makes enough generations to run into the limit on packs.
func (w *world) age(t *rapid.T) {
	m, first := w.machine(t), rapid.Int64Range(0, 200).Draw(t, "first")
	for page := range int64(frames.MaxPacks / 2) {
		m.dirty = append(m.dirty, func(c *change) { c.write("ram", first+page*3, uint64(len(w.models))) })
		w.commit(t, m, Meta{Sleep: true})
	}
}

func (w *world) sleep(t *rapid.T) {
	m := w.machine(t)
	w.commit(t, m, Meta{Sleep: true})
	w.wake(t, m)
}

func (w *world) wake(t *rapid.T, m *machine) *machine {
	img, _ := lend(t, w.store, m.head, m.owner)
	defer img.Close()
	check(t, compareImage(img, w.models[m.head]))
	checkCarried(t, w.store, m.head, m.owner, w.models[m.head])
	return m
}

// start returns a new machine at a snapshot.
func (w *world) start(t *rapid.T, id ID) *machine {
	w.owners++
	return w.wake(t, &machine{head: id, owner: strconv.Itoa(w.owners)})
}

func (w *world) fork(t *rapid.T) {
	m := w.machine(t)
	w.commit(t, m, Meta{Unlisted: true, Sleep: rapid.Bool().Draw(t, "asleep")})
	w.machines = append(w.machines, w.start(t, m.head))
}

func (w *world) rollback(t *rapid.T) {
	if len(w.listed) > 0 {
		*w.machine(t) = *w.start(t, w.listed[w.pick(t)])
	}
}

func (w *world) remove(t *rapid.T) {
	if len(w.listed) > 0 {
		i := w.pick(t)
		check(t, w.store.Remove(w.listed[i]))
		w.listed = slices.Delete(w.listed, i, i+1)
	}
}

func (w *world) heads() (ids []ID, _ error) {
	for _, m := range w.machines {
		ids = append(ids, m.head)
	}
	return ids, nil
}

func (w *world) gc(t *rapid.T) {
	collect(t, w.store, GCOptions{Keep: w.heads})
	w.checkAll(t)
}

// move merges parts of the same packs into the other store, again and again.
func (w *world) move(t *rapid.T) {
	id := w.machine(t).head
	_, err := w.other.Import(t.Context(), bytes.NewReader(export(t, w.store, id)))
	check(t, err)
	check(t, compare(w.other, id, w.models[id]))
	checkMapped(t, w.other, id, w.models[id])
	verify(t, w.other)
}

func (w *world) checkAll(t *rapid.T) {
	want, _ := w.heads()
	want = slices.Compact(slices.Sorted(slices.Values(append(want, w.listed...))))
	catalog, err := w.store.catalog()
	check(t, err)
	if got := slices.Sorted(maps.Keys(catalog)); !slices.Equal(got, want) {
		t.Fatalf("the store has %v, want %v", got, want)
	}
	for _, id := range want {
		check(t, compare(w.store, id, w.models[id]))
	}
	verify(t, w.store)
	checkFollowers(t, w.store, want)
}

// Set -rapid.seed or -rapid.checks to explore further.
func TestStoreMatchesModel(t *testing.T) {
	given := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "20", "rapid.nofailfile": "true"} {
		if !given[name] {
			check(t, flag.Set(name, value))
		}
	}
	root := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		defer os.RemoveAll(root)
		w := &world{store: openStore(t, root+"/a"), other: openStore(t, root+"/b"), models: map[ID]model{}}
		first := &machine{owner: "first", dirty: []func(*change){func(c *change) {
			for space, size := range spaceSizes {
				c.reset(space, size)
			}
			c.write("ram", 40, mixed(1, 64)...)
		}}}
		w.machines = []*machine{first}
		w.commit(t, first, Meta{Base: true})
		t.Repeat(map[string]func(*rapid.T){
			"write": w.write, "write again": w.write, "zero": w.zero, "reset": w.reset, "snapshot": w.snapshot, "age": w.age,
			"sleep": w.sleep, "fork": w.fork, "rollback": w.rollback, "remove": w.remove, "gc": w.gc, "move": w.move,
		})
		w.gc(t)
	})
}
