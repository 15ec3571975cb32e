// Command devices offers kubelet devices that do not exist: `devices plugin` as a device plugin, and
// `devices driver` as a driver for ResourceClaims. Neither calls the API.
package main

import (
	"context"
	"log"
	"net"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	deviceapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

const (
	resource     = "lab.invalid/scanner"
	driverName   = "devices.lab.invalid"
	pluginSocket = deviceapi.DevicePluginPath + "scanner.sock"
	driverSocket = "/var/lib/kubelet/plugins_registry/devices.sock"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

type plugin struct {
	deviceapi.UnimplementedDevicePluginServer
}

func (plugin) GetDevicePluginOptions(context.Context, *deviceapi.Empty) (*deviceapi.DevicePluginOptions, error) {
	return &deviceapi.DevicePluginOptions{}, nil
}

func (plugin) ListAndWatch(_ *deviceapi.Empty, stream deviceapi.DevicePlugin_ListAndWatchServer) error {
	devices := []*deviceapi.Device{{ID: "only", Health: deviceapi.Healthy}}
	if err := stream.Send(&deviceapi.ListAndWatchResponse{Devices: devices}); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

func (plugin) Allocate(_ context.Context, asked *deviceapi.AllocateRequest) (*deviceapi.AllocateResponse, error) {
	reply := &deviceapi.AllocateResponse{}
	for range asked.ContainerRequests {
		given := &deviceapi.ContainerAllocateResponse{Envs: map[string]string{"SCANNER": "only"}}
		reply.ContainerResponses = append(reply.ContainerResponses, given)
	}
	return reply, nil
}

type driver struct {
	draapi.UnimplementedDRAPluginServer
	registration.UnimplementedRegistrationServer
}

func (driver) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	versions := []string{draapi.DRAPluginService}
	return &registration.PluginInfo{Type: registration.DRAPlugin, Name: driverName, SupportedVersions: versions}, nil
}

func (driver) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

func (driver) NodePrepareResources(_ context.Context, asked *draapi.NodePrepareResourcesRequest) (*draapi.NodePrepareResourcesResponse, error) {
	claims := map[string]*draapi.NodePrepareResourceResponse{}
	for _, each := range asked.Claims {
		claims[each.UID] = &draapi.NodePrepareResourceResponse{}
	}
	return &draapi.NodePrepareResourcesResponse{Claims: claims}, nil
}

func (driver) NodeUnprepareResources(_ context.Context, asked *draapi.NodeUnprepareResourcesRequest) (*draapi.NodeUnprepareResourcesResponse, error) {
	claims := map[string]*draapi.NodeUnprepareResourceResponse{}
	for _, each := range asked.Claims {
		claims[each.UID] = &draapi.NodeUnprepareResourceResponse{}
	}
	return &draapi.NodeUnprepareResourcesResponse{Claims: claims}, nil
}

func serve(path string, register func(*grpc.Server)) *grpc.Server {
	os.Remove(path)
	server := grpc.NewServer()
	register(server)
	go server.Serve(must(net.Listen("unix", path)))
	return server
}

func main() {
	if os.Args[1] == "driver" {
		serve(driverSocket, func(server *grpc.Server) {
			draapi.RegisterDRAPluginServer(server, driver{})
			registration.RegisterRegistrationServer(server, driver{})
		})
		select {}
	}
	// A kubelet that starts removes the socket, and expects the plugin to register again.
	for {
		server := serve(pluginSocket, func(server *grpc.Server) { deviceapi.RegisterDevicePluginServer(server, plugin{}) })
		kubelet := must(grpc.NewClient("unix://"+deviceapi.KubeletSocket, grpc.WithTransportCredentials(insecure.NewCredentials())))
		request := &deviceapi.RegisterRequest{Version: deviceapi.Version, Endpoint: "scanner.sock", ResourceName: resource}
		_, err := deviceapi.NewRegistrationClient(kubelet).Register(context.Background(), request)
		for time.Sleep(time.Second); err == nil; time.Sleep(time.Second) {
			_, err = os.Stat(pluginSocket)
		}
		log.Print(err)
		server.Stop()
		kubelet.Close()
	}
}
