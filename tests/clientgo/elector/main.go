// Command elector is one of an active and standby pair, on client-go's leader election with its usual timings.
// While it leads, it answers HTTP with its name. Otherwise it answers 503, which keeps it out of its Service.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordination "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

func main() {
	host, _ := os.Hostname()
	name := flag.String("name", host, "this candidate's identity")
	namespace := flag.String("namespace", "default", "the Lease's namespace")
	lease := flag.String("lease", "orders", "the Lease's name")
	server := flag.String("server", "", "the hub's URL, for the token in $TOKEN; by default as in a pod")
	listen := flag.String("listen", ":8080", "where to answer")
	flag.Parse()

	config := &rest.Config{Host: *server, BearerToken: os.Getenv("TOKEN")}
	if *server == "" {
		var err error
		if config, err = rest.InClusterConfig(); err != nil {
			log.Fatal(err)
		}
	}
	config.Timeout = 5 * time.Second // as controller-runtime sets it

	var leading atomic.Bool
	http.HandleFunc("/", func(reply http.ResponseWriter, _ *http.Request) {
		if !leading.Load() {
			reply.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprintln(reply, *name)
	})
	go func() { log.Fatal(http.ListenAndServe(*listen, nil)) }()

	lock := &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: *namespace, Name: *lease},
		Client:     coordination.NewForConfigOrDie(config),
		LockConfig: resourcelock.ResourceLockConfig{Identity: *name},
	}
	leaderelection.RunOrDie(context.Background(), leaderelection.LeaderElectionConfig{
		Lock:          lock,
		LeaseDuration: 15 * time.Second,
		RenewDeadline: 10 * time.Second,
		RetryPeriod:   2 * time.Second,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(context.Context) { leading.Store(true) },
			OnStoppedLeading: func() { log.Fatal("the Lease is lost") },
		},
	})
}
