// Command recorders records Events about one pod with both of client-go's recorders.
//
// Each line on standard input is "core REASON" or "events REASON". For each write that a recorder
// makes, it prints the API, the verb and the outcome as the recorder's sink saw it.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes/scheme"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	eventsclient "k8s.io/client-go/kubernetes/typed/events/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/tools/record"
)

func report(write string, count int32, err error) {
	if err == nil {
		fmt.Println(write, count)
	} else if reason := errors.ReasonForError(err); reason != "" {
		fmt.Println(write, reason)
	} else {
		fmt.Println(write, err)
	}
}

type coreSink struct{ record.EventSink }

func (s coreSink) Create(event *corev1.Event) (*corev1.Event, error) {
	made, err := s.EventSink.Create(event)
	report("core create", made.Count, err)
	return made, err
}

func (s coreSink) Patch(event *corev1.Event, patch []byte) (*corev1.Event, error) {
	made, err := s.EventSink.Patch(event, patch)
	report("core patch", made.Count, err)
	return made, err
}

type eventsSink struct{ events.EventSink }

func seriesCount(event *eventsv1.Event) int32 {
	if event == nil || event.Series == nil {
		return 1
	}
	return event.Series.Count
}

func (s eventsSink) Create(ctx context.Context, event *eventsv1.Event) (*eventsv1.Event, error) {
	made, err := s.EventSink.Create(ctx, event)
	report("events create", seriesCount(made), err)
	return made, err
}

func (s eventsSink) Patch(ctx context.Context, event *eventsv1.Event, patch []byte) (*eventsv1.Event, error) {
	made, err := s.EventSink.Patch(ctx, event, patch)
	report("events patch", seriesCount(made), err)
	return made, err
}

func main() {
	kubeconfig := flag.String("kubeconfig", "", "the server to write to")
	namespace := flag.String("namespace", "", "the pod's namespace")
	media := flag.String("media-type", "", "the only media type to send and accept")
	flag.Parse()
	if *kubeconfig == "" {
		log.Fatal("--kubeconfig is required")
	}
	config, err := clientcmd.BuildConfigFromFlags("", *kubeconfig)
	if err != nil {
		log.Fatal(err)
	}
	config.ContentType, config.AcceptContentTypes = *media, *media

	coreBroadcaster := record.NewBroadcaster()
	coreBroadcaster.StartRecordingToSink(coreSink{&coreclient.EventSinkImpl{Interface: coreclient.NewForConfigOrDie(config).Events("")}})
	core := coreBroadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "tester"})

	broadcaster := events.NewBroadcaster(eventsSink{&events.EventSinkImpl{Interface: eventsclient.NewForConfigOrDie(config)}})
	if err := broadcaster.StartRecordingToSinkWithContext(context.Background()); err != nil {
		log.Fatal(err)
	}
	modern := broadcaster.NewRecorder(scheme.Scheme, "tester")

	pod := &corev1.ObjectReference{Kind: "Pod", APIVersion: "v1", Namespace: *namespace, Name: "web"}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		if api, reason, _ := strings.Cut(lines.Text(), " "); api == "core" {
			core.Event(pod, corev1.EventTypeWarning, reason, "it happened")
		} else {
			modern.Eventf(pod, nil, corev1.EventTypeWarning, reason, "Testing", "it happened")
		}
	}
}
