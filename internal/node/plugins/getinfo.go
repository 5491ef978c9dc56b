package plugins

import (
	"context"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// info is PluginInfo of k8s.io/kubelet/pkg/apis/pluginregistration/v1, whose module is not worth three strings.
type info struct{ kind, name, endpoint string }

var kinds = map[string]evidence.PluginKind{"CSIPlugin": evidence.CSIDriver, "DRAPlugin": evidence.DRADriver}

func getInfo(ctx context.Context, address string) (info, error) {
	const maxReply = 16 << 10
	conn, err := socket.GRPC(address, answerLimit, maxReply)
	if err != nil {
		return info{}, err
	}
	defer conn.Close()
	var reply emptypb.Empty
	if err := conn.Invoke(ctx, "/pluginregistration.Registration/GetInfo", &emptypb.Empty{}, &reply); err != nil {
		return info{}, err
	}
	text := map[protowire.Number]string{}
	for fields := reply.ProtoReflect().GetUnknown(); len(fields) > 0; {
		number, kind, size := protowire.ConsumeField(fields)
		if size < 0 {
			return info{}, protowire.ParseError(size)
		}
		if kind == protowire.BytesType {
			_, _, tag := protowire.ConsumeTag(fields)
			text[number], _ = protowire.ConsumeString(fields[tag:])
		}
		fields = fields[size:]
	}
	return info{kind: text[1], name: text[2], endpoint: text[3]}, nil
}
