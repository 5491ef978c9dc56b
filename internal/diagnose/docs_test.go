package diagnose

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

func causesPage(t *testing.T) string {
	page, err := os.ReadFile("../../docs/causes.md")
	if err != nil {
		t.Fatal(err)
	}
	return string(page)
}

func TestEveryCodeIsDocumented(t *testing.T) {
	parts := strings.Split(causesPage(t), "\n## ")
	index, sections := parts[0], map[string]string{}
	for _, section := range parts[1:] {
		code, text, _ := strings.Cut(section, "\n")
		sections[code] = text
	}

	codes := map[string]bool{string(Unknown): true}
	for _, kind := range kinds {
		codes[string(kind.Code)] = true
	}
	for code := range codes {
		for _, label := range []string{"Meaning", "What to do", "Witness"} {
			if !regexp.MustCompile(`(?m)^\*\*` + label + `\.\*\* \S`).MatchString(sections[code]) {
				t.Errorf("docs/causes.md has no %q for %s", label, code)
			}
		}
		if !strings.Contains(index, "["+code+"](#"+code+")") {
			t.Errorf("the table in docs/causes.md lacks %s", code)
		}
		delete(sections, code)
	}
	for code := range sections {
		t.Errorf("docs/causes.md describes %s, which is no code", code)
	}
}
