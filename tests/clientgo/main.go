// Command clientgo runs real client-go informers for Services, Endpoints and EndpointSlices.
//
// It prints "synced" once they have filled. Then, for each line on standard input, it prints one
// line of JSON: what the informers hold, and the requests that they have made.
// KUBE_FEATURE_WatchListClient in the environment chooses how they fill.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/features"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

type exchange struct {
	Query       string `json:"query"`
	Status      int    `json:"status"`
	ContentType string `json:"contentType"`
}

type journal struct {
	sync.Mutex
	exchanges []exchange
}

type recorder struct {
	next    http.RoundTripper
	journal *journal
}

func (r recorder) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := r.next.RoundTrip(request)
	if err == nil {
		r.journal.Lock()
		defer r.journal.Unlock()
		seen := exchange{request.URL.RawQuery, response.StatusCode, response.Header.Get("Content-Type")}
		r.journal.exchanges = append(r.journal.exchanges, seen)
	}
	return response, err
}

func inform(ctx context.Context, client cache.Getter, resource string, example runtime.Object) cache.Store {
	source := cache.NewListWatchFromClient(client, resource, "", fields.Everything())
	informer := cache.NewSharedInformer(source, example, 0)
	go informer.RunWithContext(ctx)
	cache.WaitForCacheSync(ctx.Done(), informer.HasSynced)
	return informer.GetStore()
}

func main() {
	kubeconfig := flag.String("kubeconfig", "", "the server to read from")
	inCluster := flag.Bool("in-cluster", false, "use only what kubelet gives a pod")
	accept := flag.String("accept", runtime.ContentTypeJSON, "the only media type to accept")
	flag.Parse()
	if (*kubeconfig != "") == *inCluster {
		log.Fatal("one of --kubeconfig and --in-cluster is required")
	}
	load := rest.InClusterConfig
	if !*inCluster {
		load = func() (*rest.Config, error) { return clientcmd.BuildConfigFromFlags("", *kubeconfig) }
	}
	config, err := load()
	if err != nil {
		log.Fatal(err)
	}
	config.ContentType, config.AcceptContentTypes = *accept, *accept
	requests := &journal{}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return recorder{next, requests} })

	ctx := context.Background()
	core := coreclient.NewForConfigOrDie(config).RESTClient()
	discovery := discoveryclient.NewForConfigOrDie(config).RESTClient()
	stores := map[string]cache.Store{
		"services":       inform(ctx, core, "services", &corev1.Service{}),
		"endpoints":      inform(ctx, core, "endpoints", &corev1.Endpoints{}),
		"endpointslices": inform(ctx, discovery, "endpointslices", &discoveryv1.EndpointSlice{}),
	}
	fmt.Println("synced")

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		requests.Lock()
		report := map[string]any{"requests": requests.exchanges, "watchList": features.FeatureGates().Enabled(features.WatchListClient)}
		requests.Unlock()
		for resource, store := range stores {
			report[resource] = store.List()
		}
		if err := json.NewEncoder(os.Stdout).Encode(report); err != nil {
			log.Fatal(err)
		}
	}
}
