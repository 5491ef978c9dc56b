// Package terminal writes the answers of status and explain for people. All text from the node passes through
// safetext here once more, since the answer may come from another version of crilens.
package terminal

import (
	"cmp"
	"io"
	"os"
	"strings"

	"github.com/rivo/uniseg"

	"golang.org/x/term"

	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// textWidth is the width of everything but the status table, which keeps names whole so that they can be copied.
	textWidth = 80
	minWidth  = 40
	// labelWidth fits "Evidence" and a gap.
	labelWidth = 10
	maxText    = 4 * safetext.MaxMessage
	columnGap  = 2
	// minNameColumn is how narrow the first column of a table may be made.
	minNameColumn = 16
)

// Screen is where text goes. With only Out set, it is a pipe.
type Screen struct {
	Out    io.Writer
	Colour bool
	// Size is nil unless Out is a terminal that can be redrawn.
	Size func() (columns, rows int)
}

// Detect finds out what f can do.
func Detect(f *os.File) Screen {
	fd := int(f.Fd())
	if !term.IsTerminal(fd) || os.Getenv("TERM") == "dumb" {
		return Screen{Out: f}
	}
	return Screen{Out: f, Colour: os.Getenv("NO_COLOR") == "", Size: func() (int, int) {
		columns, rows, err := term.GetSize(fd)
		if err != nil || columns == 0 || rows == 0 {
			return textWidth, 24
		}
		return columns, rows
	}}
}

// A style is the parameter of an SGR escape sequence.
type style string

const (
	plain  style = ""
	bold   style = "1"
	dim    style = "2"
	red    style = "31"
	green  style = "32"
	yellow style = "33"
	alert  style = "1;31"
)

// A run is harmless text in one style. Escape sequences are added only when a line is written, so that widths are easy.
type run struct {
	text  string
	style style
}

func styled(s style, text string) run { return run{safetext.Line(text, maxText), s} }

func gap(columns int) run { return run{text: strings.Repeat(" ", max(columns, 0))} }

type line []run

func (l line) columns() (n int) {
	for _, r := range l {
		n += columns(r.text)
	}
	return n
}

func (l line) clip(limit int) line {
	var clipped line
	for _, r := range l {
		r.text, _ = cut(r.text, limit)
		limit -= columns(r.text)
		clipped = append(clipped, r)
	}
	return clipped
}

func (s Screen) render(l line) string {
	var b strings.Builder
	for _, r := range l {
		if s.Colour && r.style != plain && r.text != "" {
			b.WriteString("\x1b[" + string(r.style) + "m" + r.text + "\x1b[0m")
		} else {
			b.WriteString(r.text)
		}
	}
	return strings.TrimRight(b.String(), " ")
}

// A page is the lines of one answer.
type page struct {
	width int
	// redrawn is set for a frame of a watch, where no line may be wider than the screen.
	redrawn bool
	lines   []line
}

func (s Screen) page() *page {
	if s.Size == nil {
		return &page{width: textWidth}
	}
	columns, _ := s.Size()
	return &page{width: min(max(columns, minWidth), textWidth)}
}

func (s Screen) write(p *page) error {
	var b strings.Builder
	for _, l := range p.lines {
		b.WriteString(s.render(l) + "\n")
	}
	_, err := io.WriteString(s.Out, b.String())
	return err
}

func (p *page) add(runs ...run) { p.lines = append(p.lines, runs) }

// section starts a new block, after an empty line unless it is the first or there is one already.
func (p *page) section() {
	if n := len(p.lines); n > 0 && len(p.lines[n-1]) > 0 {
		p.add()
	}
}

// field adds a label and its text, which is wrapped beside it.
func (p *page) field(label string, text ...run) {
	p.wrap(line{styled(dim, label), gap(labelWidth - len(label))}, labelWidth, text...)
}

// wrap adds text after first, and breaks it into further lines that are indented. A path or a command that is too long
// gets a line of its own, and runs over its end.
func (p *page) wrap(first line, indent int, text ...run) {
	current, room, empty := first, p.width-first.columns(), true
	next := func() {
		p.add(current...)
		current, room, empty = line{gap(indent)}, p.width-indent, true
	}
	for _, r := range text {
		for _, word := range words(r.text) {
			if !empty && columns(word)+1 > room {
				next()
			}
			for whole := pasteable(word) && !p.redrawn; !whole && columns(word) > room; {
				head, tail := cut(word, room)
				current, word = append(current, run{head, r.style}), tail
				next()
			}
			if !empty {
				word = " " + word
			}
			if !empty && current[len(current)-1].style == r.style {
				current[len(current)-1].text += word
			} else {
				current = append(current, run{word, r.style})
			}
			room, empty = room-columns(word), false
		}
	}
	p.add(current...)
}

func heading(titles ...string) (l line) {
	for _, title := range titles {
		l = append(l, styled(dim, title))
	}
	return l
}

// align lays out a heading and its rows, which have a run for each cell. It leaves out a column that only the heading
// has. Unless fit is zero, it narrows the first column to make the table fit in that many.
func align(rows []line, fit int) []line {
	widths, total := make([]int, len(rows[0])), -columnGap
	for i, title := range rows[0] {
		for _, r := range rows[1:] {
			widths[i] = max(widths[i], columns(r[i].text))
		}
		if widths[i] > 0 {
			widths[i] = max(widths[i], columns(title.text))
			total += widths[i] + columnGap
		}
	}
	if fit > 0 {
		widths[0] = min(widths[0], max(widths[0]-(total-fit), minNameColumn))
	}
	lines := make([]line, len(rows))
	for n, r := range rows {
		for i, cell := range r {
			if widths[i] > 0 {
				cell.text = abridge(cmp.Or(cell.text, "-"), widths[i])
				lines[n] = append(lines[n], cell, gap(widths[i]-columns(cell.text)+columnGap))
			}
		}
	}
	return lines
}

func columns(s string) int { return uniseg.StringWidth(s) }

// cut splits s after as much as fits in limit columns.
func cut(s string, limit int) (head, tail string) {
	for i, r := range s {
		if limit -= columns(string(r)); limit < 0 {
			return s[:i], s[i:]
		}
	}
	return s, ""
}

// abridge fits s in limit columns by leaving out its middle: names of pods and containers differ at their ends.
func abridge(s string, limit int) string {
	if columns(s) <= limit {
		return s
	}
	head, _ := cut(s, limit*2/3)
	_, tail := cut(s, columns(s)-(limit-1-columns(head)))
	tail, _ = cut(tail, limit-1-columns(head))
	return head + "…" + tail
}
