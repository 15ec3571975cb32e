// Command routes stands in for a CNI daemon. As a pod, it makes the requests that flannel makes, and
// routes each other node's pod ranges to that node's addresses. With CNI_CONFIG set, it also writes
// the node's network configuration to that file.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

const addressKey = "routes.lab.invalid/address"

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func ip(arguments ...string) {
	if said, err := exec.Command("ip", arguments...).CombinedOutput(); err != nil {
		log.Printf("ip %v: %v: %s", arguments, err, said)
	}
}

func configure(path string, podRanges []string) {
	if len(podRanges) == 0 {
		log.Fatal("the node has no pod range yet")
	}
	type object = map[string]any
	var ranges [][]object
	for _, each := range podRanges {
		ranges = append(ranges, []object{{"subnet": each}})
	}
	ipam := object{"type": "host-local", "ranges": ranges, "dataDir": "/run/cni-addresses"}
	bridge := object{"type": "bridge", "isDefaultGateway": true, "ipMasq": true, "hairpinMode": true, "ipam": ipam}
	network := must(json.Marshal(object{"cniVersion": "1.0.0", "name": "pods", "plugins": []object{bridge}}))
	if err := os.WriteFile(path, network, 0o644); err != nil {
		log.Fatal(err)
	}
}

func main() {
	ctx := context.Background()
	core := coreclient.NewForConfigOrDie(must(rest.InClusterConfig()))
	self := must(core.Pods(os.Getenv("POD_NAMESPACE")).Get(ctx, os.Getenv("POD_NAME"), metav1.GetOptions{})).Spec.NodeName

	route := func(verb string, object any) {
		node, known := object.(*corev1.Node)
		if !known || node.Name == self {
			return
		}
		for _, address := range strings.Fields(strings.ReplaceAll(node.Annotations[addressKey], ",", " ")) {
			for _, pods := range node.Spec.PodCIDRs {
				if strings.Contains(address, ":") == strings.Contains(pods, ":") {
					ip("route", verb, pods, "via", address)
				}
			}
		}
	}
	nodes, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(core.RESTClient(), "nodes", "", fields.Everything()),
		ObjectType:    &corev1.Node{},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(added any) { route("replace", added) },
			UpdateFunc: func(_, changed any) { route("replace", changed) },
			DeleteFunc: func(gone any) { route("delete", gone) },
		},
	})
	go informer.RunWithContext(ctx)
	cache.WaitForCacheSync(ctx.Done(), informer.HasSynced)

	own, listed, _ := nodes.GetByKey(self)
	if !listed {
		log.Fatalf("node %s is not listed", self)
	}
	// It cannot start without this write, so an offline start depends on the hub having kept its result.
	if address := os.Getenv("NODE_IP"); own.(*corev1.Node).Annotations[addressKey] != address {
		patch := map[string]any{"metadata": map[string]any{"annotations": map[string]string{addressKey: address}}}
		must(core.Nodes().Patch(ctx, self, types.StrategicMergePatchType, must(json.Marshal(patch)), metav1.PatchOptions{}, "status"))
	}
	// This one may fail.
	if _, err := core.Nodes().PatchStatus(ctx, self, []byte(`{"status":{"conditions":[{"type":"NetworkUnavailable","status":"False"}]}}`)); err != nil {
		log.Print(err)
	}
	if path := os.Getenv("CNI_CONFIG"); path != "" {
		configure(path, own.(*corev1.Node).Spec.PodCIDRs)
	}
	log.Print("routing")
	select {}
}
