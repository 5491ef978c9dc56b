package main

import (
	"fmt"
	"html"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/crilens/crilens/integration/internal/lab"
)

// pictures draws the manual's pictures into a directory, from what the commands print on a terminal of 80 columns.
func pictures(r *run, args []string) {
	if len(args) != 1 {
		r.Fatalf("name the directory for the pictures")
	}
	n := lab.Start(r, lab.Options{Controllers: true, Config: "budgets: " + demoBudgets})
	n.Namespace = n.NewNamespace("shop")
	n.InstallPlugin()
	draw := func(name, prefix, command string) {
		// The command that is ended part of the way fails.
		printed := n.Try("script", "-qec", "stty cols 80 rows 40; TERM=xterm "+prefix+command, "/dev/null").Stdout
		frames := redraw.Split(printed, -1)
		if err := os.WriteFile(filepath.Join(args[0], name), []byte(svg("$ "+command+"\n"+frames[len(frames)-1])), 0o644); err != nil {
			r.Fatalf("%v", err)
		}
	}
	deploySlowly(n)
	draw("wait.svg", "exec timeout --foreground -s KILL 11.5 ", "kubectl crilens wait -n shop deploy/catalog")

	web := n.Pod("web-0")
	n.HangCNI(web, lab.CNIHang{Lock: true})
	n.WaitPodEvent(n.Create(web), "StepOverBudget")
	draw("explain.svg", "", "crilens explain shop/web-0")
}

var (
	// redraw begins each frame of a watch but the first.
	redraw  = regexp.MustCompile(`\r\x1b\[\d+A`)
	erasing = regexp.MustCompile(`\x1b\[\d?[KJ]|\r`)
	styled  = regexp.MustCompile(`\x1b\[([\d;]+)m(.*?)\x1b\[0m`)
)

// svg draws the text of a terminal. Each class is named for the parameter of an escape sequence.
func svg(text string) string {
	const width, lineHeight, margin = 700, 18, 14
	lines := strings.Split(strings.TrimSpace(erasing.ReplaceAllString(text, "")), "\n")
	var b strings.Builder
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="monospace" font-size="14" fill="#e6e6e6">`+"\n", width, len(lines)*lineHeight+2*margin)
	b.WriteString("<style>.s1{font-weight:bold} .s2{fill:#999} .s31{fill:#f77} .s32{fill:#8d8} .s33{fill:#ec6}</style>\n")
	b.WriteString(`<rect width="100%" height="100%" rx="6" fill="#1c1c1c"/>` + "\n")
	for i, line := range lines {
		line = styled.ReplaceAllStringFunc(html.EscapeString(line), func(run string) string {
			m := styled.FindStringSubmatch(run)
			return fmt.Sprintf(`<tspan class="s%s">%s</tspan>`, strings.ReplaceAll(m[1], ";", " s"), m[2])
		})
		fmt.Fprintf(&b, `<text x="%d" y="%d" xml:space="preserve">%s</text>`+"\n", margin, margin+(i+1)*lineHeight-4, line)
	}
	return b.String() + "</svg>\n"
}
