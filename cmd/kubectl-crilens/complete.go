package main

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/cluster"
	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/view"
)

// completionLimit keeps a cluster that does not answer from holding up the shell.
const completionLimit = 5 * time.Second

// A lister offers the words that could be meant by what has been typed.
type lister func(ctx context.Context, client *cluster.Client, namespace, typed string, offer func(string)) error

func completeFlag(cmd *cobra.Command, flag string, complete cobra.CompletionFunc) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, complete))
}

func (c *connection) complete(list lister) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionLimit)
		defer cancel()
		var words []string
		if client, namespace, err := c.open(); err == nil {
			_ = list(ctx, client, namespace, typed, func(word string) { words = append(words, word) }) // a shell has no place for an error
		}
		return startingWith(typed, words)
	}
}

// completeTarget completes a command's one argument.
func (c *connection) completeTarget(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return c.complete(targets)(cmd, args, typed)
}

func startingWith(typed string, words []string) ([]string, cobra.ShellCompDirective) {
	words = slices.DeleteFunc(words, func(word string) bool { return !strings.HasPrefix(word, typed) })
	slices.Sort(words)
	return slices.Compact(words), cobra.ShellCompDirectiveNoFileComp
}

func (c *connection) contexts(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	config, _ := c.kube.ToRawKubeConfigLoader().RawConfig() // it is empty after an error
	return startingWith(typed, slices.Collect(maps.Keys(config.Contexts)))
}

func namespaces(ctx context.Context, client *cluster.Client, _, _ string, offer func(string)) error {
	return client.EachNamespace(ctx, func(namespace *corev1.Namespace) { offer(namespace.Name) })
}

func nodes(ctx context.Context, client *cluster.Client, _, _ string, offer func(string)) error {
	return client.EachNode(ctx, "", func(node *corev1.Node) { offer(node.Name) })
}

// targets offers pods and their workloads, and keeps the spelling of a kind that has been typed.
func targets(ctx context.Context, client *cluster.Client, namespace, typed string, offer func(string)) error {
	spelling, _, hasKind := strings.Cut(typed, "/")
	if assess.ParseTarget(typed).Kind == "node" {
		return nodes(ctx, client, namespace, typed, func(name string) { offer(spelling + "/" + name) })
	}
	_, err := client.EachPod(ctx, cluster.Scope{Namespace: namespace}, func(pod *corev1.Pod) {
		owner := view.OwnerOf(pod)
		for _, t := range []assess.Target{{Kind: "pod", Name: pod.Name}, {Kind: strings.ToLower(owner.Kind), Name: owner.Name}} {
			switch {
			case t.Name == "":
			case hasKind && assess.ParseTarget(typed).Kind == t.Kind:
				offer(spelling + "/" + t.Name)
			case t.Kind == "pod":
				offer(t.Name)
			default:
				offer(t.String())
			}
		}
	})
	return err
}
