// The real sockets, between a scripted agent and the CLI's client.

#include "daemon/rpc/server.h"

#include <grpcpp/create_channel_posix.h>

#include <random>

#include "base/limits.h"
#include "base/unix_socket.h"
#include "cli/client.h"
#include "daemon/node/node.h"
#include "daemon/rpc/listener.h"
#include "daemon/store/download.h"
#include "proto/ingest.grpc.pb.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

struct WireAgent {
  explicit WireAgent(const std::filesystem::path& socket)
      : stub(pb::Ingest::NewStub(grpc::CreateInsecureChannelFromFd("agent", ConnectUnix(socket).value().Release()))),
        wire(stub->Stream(&context)) {}

  // Gives the daemon's first directive, or nothing if it closed the stream.
  std::optional<pb::Directive> Hello(uint64_t instance, const std::string& command = "") {
    pb::Batch batch;
    pb::Process& process = *batch.mutable_records()->mutable_meta()->mutable_process();
    process.set_instance(instance);
    process.set_job("../a b");
    process.set_command(command);
    wire->Write(batch);
    return Next();
  }

  std::optional<pb::Directive> Next() {
    pb::Directive directive;
    return wire->Read(&directive) ? std::optional(directive) : std::nullopt;
  }

  grpc::ClientContext context;
  std::unique_ptr<pb::Ingest::Stub> stub;
  std::unique_ptr<grpc::ClientReaderWriter<pb::Batch, pb::Directive>> wire;
};

class ServerTest : public ::testing::Test {
 protected:
  absl::Status FetchInto(const std::filesystem::path& output) {
    Download download(output);
    return client_.Fetch({}, download);
  }

  TempFolder folder_;
  Node node_{{.name = "node", .state_dir = folder_.path() / "state"}};
  std::unique_ptr<Server> server_ = Server::Start(node_, {.runtime_dir = folder_.path()}).value();
  Client client_ = Client::Connect(folder_.path()).value();
};

TEST_F(ServerTest, ARecordingReachesTheUsersFolderAndNoOtherCapture) {
  WireAgent agent(AgentSocket(folder_.path()));
  ASSERT_TRUE(agent.Hello(5));
  ASSERT_OK_AND_ASSIGN(const pb::StatusReply status, client_.Status({}));
  EXPECT_EQ(status.hosts(0).job().uid(), getuid());
  EXPECT_EQ(status.hosts(0).processes(0).pid(), getpid());

  // Random times do not compress, so that the segment takes several chunks.
  pb::Batch batch;
  batch.set_sequence(1);
  batch.set_recording(kSelfStarted);
  batch.mutable_records()->mutable_meta()->set_end_ns(1);
  std::mt19937_64 random(8);
  std::vector<Launch> launches(300'000);
  for (Launch& launch : launches) launch.time_ns = random() >> 4;
  EncodeRows(launches, *batch.mutable_records()->mutable_launches());
  ASSERT_TRUE(agent.wire->Write(batch));
  agent.wire->WritesDone();
  while (agent.Next()) {
  }
  ASSERT_TRUE(agent.wire->Finish().ok());
  ASSERT_OK(client_.Stop({}).status());

  const std::filesystem::path output = folder_.path() / "capture";
  ASSERT_OK(FetchInto(output));
  ASSERT_OK(FetchInto(output));
  ASSERT_OK_AND_ASSIGN(Capture capture, OpenCapture(output));
  ASSERT_EQ(capture.parts.size(), 1);
  ASSERT_OK_AND_ASSIGN(const BlockReader reader, BlockReader::Open(capture.parts[0].processes.at(0).segments.at(0)));
  pb::Launches stored;
  ASSERT_OK(reader.Read(reader.blocks().back(), stored));
  EXPECT_TRUE(stored.SerializeAsString() == batch.records().launches().SerializeAsString());

  capture.parts[0].manifest.set_recording(99);
  ASSERT_OK(WriteManifest(capture.parts[0].folder, capture.parts[0].manifest));
  EXPECT_TRUE(absl::IsAlreadyExists(FetchInto(output)));
  EXPECT_EQ(ReadManifest(capture.parts[0].folder)->recording(), 99);
}

TEST_F(ServerTest, BadStreamsAreRefusedAndEachSocketHasOneService) {
  WireAgent oversized(AgentSocket(folder_.path()));
  EXPECT_FALSE(oversized.Hello(5, std::string(kMaxAgentMessageBytes, 'x')));
  WireAgent nameless(AgentSocket(folder_.path()));
  EXPECT_FALSE(nameless.Hello(0));
  EXPECT_EQ(nameless.wire->Finish().error_code(), grpc::INVALID_ARGUMENT);
  WireAgent astray(ControlSocket(folder_.path()));
  EXPECT_FALSE(astray.Hello(6));
  EXPECT_EQ(astray.wire->Finish().error_code(), grpc::UNIMPLEMENTED);
  EXPECT_EQ(client_.Jobs().value().hosts(0).jobs_size(), 0);
}

TEST_F(ServerTest, ItStopsWithAStreamOpen) {
  WireAgent agent(AgentSocket(folder_.path()));
  ASSERT_TRUE(agent.Hello(5));
  server_.reset();
  EXPECT_FALSE(agent.Next());
  EXPECT_TRUE(absl::IsUnavailable(client_.Jobs().status()));
  EXPECT_FALSE(std::filesystem::exists(ControlSocket(folder_.path())));
}

TEST(Listener, BoundsAUsersOpenConnections) {
  const TempFolder folder;
  const std::filesystem::path path = folder.path() / "socket";
  ASSERT_OK(Listener::Create(path, 1).status());  // Leaves a stale socket.
  ASSERT_OK_AND_ASSIGN(Listener listener, Listener::Create(path, 1));
  const std::array<absl::StatusOr<Fd>, 3> clients = {ConnectUnix(path), ConnectUnix(path), ConnectUnix(path)};
  {
    ASSERT_OK_AND_ASSIGN(const Fd first, listener.Accept());
    EXPECT_EQ(ReadPeerCredentials(first.get())->pid, getpid());
    EXPECT_FALSE(listener.Accept()->valid());
  }
  EXPECT_TRUE(listener.Accept()->valid());
}

}  // namespace
}  // namespace ndtrace
