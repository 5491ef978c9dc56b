package cli

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/internal/output/starts"
)

// SinceFlag adds --since to a command. since keeps its value if the flag is not given.
func SinceFlag(cmd *cobra.Command, since *time.Time, ifUnset string) {
	usage := "leave out what ended before this `time`, such as \"2026-03-01 02:00\", or an age such as 90m or 7d" + ifUnset
	cmd.Flags().Func("since", usage, func(s string) error {
		if age, ok := parseAge(s); ok {
			*since = time.Now().Add(-age)
			return nil
		}
		for _, layout := range []string{time.RFC3339, time.DateTime, "2006-01-02 15:04", time.DateOnly} {
			if t, err := time.ParseInLocation(layout, s, time.Local); err == nil {
				*since = t
				return nil
			}
		}
		return errors.New(`it is neither an age such as 90m or 7d, nor a time such as "2026-03-01 02:00"`)
	})
}

func parseAge(s string) (time.Duration, bool) {
	if number, ok := strings.CutSuffix(s, "d"); ok {
		days, err := strconv.ParseUint(number, 10, 16)
		return time.Duration(days) * 24 * time.Hour, err == nil
	}
	age, err := time.ParseDuration(s)
	return age, err == nil && age >= 0
}

// StartsCommand returns the command starts, without its RunE, and the query that its flags fill in. program begins its examples.
func StartsCommand(program string) (*cobra.Command, *starts.Query) {
	q := &starts.Query{Since: time.Now().Add(-24 * time.Hour), By: "workload"}
	cmd := &cobra.Command{
		Use:     "starts",
		Short:   "Show where the time of pod starts goes, and what has changed",
		Long:    "Sum up the pods' starts, from creation to Ready: their count, median and 95th percentile, and each step's share.",
		Example: "  " + program + " starts --by image\n  " + program + " starts --since 2h --compare 7d",
		Args:    cobra.NoArgs,
	}
	SinceFlag(cmd, &q.Since, " (default 24h)")
	cmd.Flags().Func("by", "group by `workload`, image or node (default workload)", func(s string) error {
		if q.By = s; starts.Keys[s] == nil {
			return errors.New("it is none of workload, image and node")
		}
		return nil
	})
	cmd.Flags().Func("compare", "compare with the same period this `long` ago, such as 7d", func(s string) error {
		age, ok := parseAge(s)
		if q.Compare = age; !ok || age == 0 {
			return errors.New("it is no age such as 90m or 7d")
		}
		return nil
	})
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if q.Compare != 0 && time.Since(q.Since).Truncate(time.Second) > q.Compare {
			return Usage(errors.New("the two periods would overlap: give a --since that is no longer than --compare"))
		}
		return nil
	}
	return cmd, q
}
