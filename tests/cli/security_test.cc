// TLS and tokens, with real handshakes.
#include "tests/cli/programs.h"
#include "tests/support/manual.h"

namespace quantd::test {
namespace {

using absl::StatusCode;

class SecurityTest : public ProgramTest {
 protected:
  SecurityTest() { options_.security.reload_interval = absl::Milliseconds(1); }

  // NAME.crt and NAME.key for localhost, signed by an authority that is made on first use.
  void Issue(const std::string& name, const std::string& authority) const {
    const std::string request =
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes ";
    EXPECT_TRUE(
        Shell(absl::StrCat(
                  "a=", authority, " n=", name, "; { [ -f $a.crt ] || ", request,
                  "-subj /CN=$a -keyout $a.key -out $a.crt; } && ", request,
                  "-subj /CN=$n -CA $a.crt -CAkey $a.key -addext subjectAltName=DNS:localhost "
                  "-addext basicConstraints=CA:FALSE -keyout new.key -out new.crt && "
                  "mv new.key $n.key && mv new.crt $n.crt"))
            .With(0));
  }

  void StartWithTls() {
    Issue("server", "ca");
    options_.security.tls_cert = Path("server.crt");
    options_.security.tls_key = Path("server.key");
    server_ = std::make_unique<TestServer>(options_);
  }

  Client Connect(ClientOptions options) const {
    if (options.address == ClientOptions().address) options.address = server_->address();
    options.retry_timeout = absl::ZeroDuration();
    return Must(Client::Create(options));
  }
  absl::Status Try(const Client& client) const { return client.Quantize(tensor_, Nf4{}).status(); }
  absl::Status TryTls(const std::string& ca, const std::string& identity = "",
                      const std::string& name = "localhost") const {
    TlsOptions tls{Path(ca + ".crt"), "", "", name};
    if (!identity.empty()) {
      tls = {tls.ca_file, Path(identity + ".crt"), Path(identity + ".key"), name};
    }
    return Try(Connect({.tls = tls}));
  }

  const Tensor tensor_ = Filled(DType::kF16, {1, 64}, 1);
  server::ServerOptions options_ = SmallOptions();
  std::unique_ptr<TestServer> server_;
};

TEST_F(SecurityTest, TheClientChecksTheServersAuthorityAndName) {
  StartWithTls();
  Issue("unused", "stranger");
  EXPECT_TRUE(TryTls("ca").ok());
  EXPECT_TRUE(absl::IsUnavailable(TryTls("stranger")));
  EXPECT_TRUE(absl::IsUnavailable(TryTls("ca", "", "elsewhere")));
  EXPECT_TRUE(absl::IsUnavailable(Try(Connect({.tls = TlsOptions{.server_name = "localhost"}}))));
  EXPECT_TRUE(absl::IsUnavailable(Try(server_->client())));
  const std::string by_name = "localhost" + server_->address().substr(9);
  for (const std::string& address : {by_name, absl::StrCat(by_name, ",", by_name)}) {
    EXPECT_TRUE(Try(Connect({address, TlsOptions{Path("ca.crt")}})).ok()) << address;
  }
}

TEST_F(SecurityTest, MutualTlsAdmitsOnlyItsAuthoritysClientsAndFollowsTheirRotation) {
  Issue("friend", "clients");
  Issue("visitor", "stranger");
  options_.security.tls_client_ca = Path("clients.crt");
  StartWithTls();
  EXPECT_TRUE(TryTls("ca", "friend").ok());
  EXPECT_FALSE(TryTls("ca").ok());
  const Client visitor = Connect(
      {.tls = TlsOptions{Path("ca.crt"), Path("visitor.crt"), Path("visitor.key"), "localhost"}});
  EXPECT_FALSE(Try(visitor).ok());
  Issue("visitor", "clients");
  EXPECT_TRUE(Eventually([&] { return Try(visitor).ok(); }));
}

TEST_F(SecurityTest, TheServerFollowsItsRotationAndKeepsOpenConnections) {
  StartWithTls();
  const Client earlier = Connect({.tls = TlsOptions{Path("ca.crt"), "", "", "localhost"}});
  EXPECT_TRUE(Try(earlier).ok());
  Issue("server", "next");
  EXPECT_TRUE(Eventually([&] { return TryTls("next").ok(); }));
  EXPECT_FALSE(TryTls("ca").ok());
  EXPECT_TRUE(Try(earlier).ok());
}

TEST_F(SecurityTest, FilesThatCannotServeAreNamed) {
  Issue("a", "ca");
  const std::string run = "quantd --backend=cpu --listen=127.0.0.1:0 --metrics_listen= ";
  EXPECT_TRUE(Shell(run + "--tls_cert=a.crt --tls_key=ca.key").With(1, "'ca.key' is not the key"));
  EXPECT_TRUE(Shell(run + "--tls_cert=a.key --tls_key=a.key").With(1, "holds no certificate"));
  EXPECT_TRUE(Shell("quantctl --tls-cert a.crt info").With(1, "must be given together"));
  EXPECT_TRUE(Shell("quantctl --tls-ca none info").With(1, "'none'"));
  WriteFile("tokens", "# none yet\n\n");
  EXPECT_TRUE(Shell(run + "--token_file=tokens").With(1, "holds no token"));
  WriteFile("tokens", "fine\nopen sesame\n");
  const Finished refused = Shell(run + "--token_file=tokens");
  EXPECT_TRUE(refused.With(1, "line 2"));
  EXPECT_FALSE(absl::StrContains(refused.output, "sesame"));
}

TEST_F(SecurityTest, EveryCallAndSharedMemoryNeedATokenFromTheFile) {
  WriteFile("tokens", "\xef\xbb\xbf# clients\r\n first \r\nsecond");
  options_.security.token_file = Path("tokens");
  options_.unix_socket = NewSocketPath();
  options_.engine.shared_memory_bytes = 1 << 20;
  server_ = std::make_unique<TestServer>(options_);
  const Weights weights = Must(Connect({.token = "first"}).PutWeights(tensor_, Nf4{}));
  for (const std::string token : {"", "firs", "firsts", "# clients", "second"}) {
    const Client client = Connect({.address = server_->unix_address(), .token = token});
    for (const absl::Status& status :
         {Try(client), client.GetInfo().status(), client.Dequantize(weights.tensor()).status(),
          client.PutWeights(tensor_, Nf4{}).status(), client.Matmul(weights, tensor_).status(),
          client.DropWeights(weights).status(), client.AllocateShared(1).status()}) {
      EXPECT_EQ(status.code(), token == "second" ? StatusCode::kOk : StatusCode::kUnauthenticated);
    }
  }
}

TEST_F(SecurityTest, BothEndsFollowATokensRotation) {
  WriteFile("tokens", "old");
  WriteFile("mine", "old\n");
  options_.security.token_file = Path("tokens");
  server_ = std::make_unique<TestServer>(options_);
  const Client client = Connect({.token_file = Path("mine")});
  EXPECT_TRUE(Try(client).ok());
  WriteFile("tokens", "new");
  EXPECT_TRUE(Eventually([&] { return absl::IsUnauthenticated(Try(client)); }));
  WriteFile("mine", "new  # since today\n");
  EXPECT_TRUE(Eventually([&] { return Try(client).ok(); }));
}

TEST_F(SecurityTest, JustTheTokensOfAReadableFileWork) {
  options_.security.token_file = Path("tokens");
  options_.metrics_listen = "127.0.0.1:0";
  WriteFile("tokens", "old");
  server_ = std::make_unique<TestServer>(options_);
  const auto works = [&](const std::string& token) { return Try(Connect({.token = token})).ok(); };
  const auto sound = [&] { return server_->Metric(R"(quantd_reload_ok{files="tokens"})") == 1; };
  const std::string utf16("\xff\xfeo\0l\0d\0", 8);
  for (const auto& [text, has_new, is_sound] :
       std::vector<std::tuple<std::string, bool, bool>>{{"", false, false},
                                                        {"# old\n", false, false},
                                                        {utf16, false, false},
                                                        {"a typo\nnew\n", true, false},
                                                        {"new\t# not old\r\n", true, true}}) {
    WriteFile("tokens", "old");
    EXPECT_TRUE(Eventually([&] { return works("old") && sound(); }));
    WriteFile("tokens", text);
    EXPECT_TRUE(Eventually([&] {
      return !works("old") && works("new") == has_new && sound() == is_sound;
    })) << text;
    EXPECT_FALSE(works(""));
  }
  std::filesystem::remove(Path("tokens"));
  EXPECT_TRUE(Eventually([&] { return !sound(); }));
  EXPECT_TRUE(works("new"));
  EXPECT_FALSE(works(""));
}

TEST_F(SecurityTest, AnOpenStreamTakesNoMoreWorkOnARevokedToken) {
  WriteFile("tokens", "old");
  options_.security.token_file = Path("tokens");
  server_ = std::make_unique<TestServer>(options_);
  Manual<v1::QuantizeRequest> stream(ChannelTo(*server_), "old");
  v1::QuantizeRequest request = RequestFor(QuantizeOp{{Nf4{}, tensor_.info}});
  AddChunk(request, "values", 0, tensor_.data);
  EXPECT_TRUE(stream.Write(request) && stream.Read().has_summary());
  WriteFile("tokens", "new");
  EXPECT_TRUE(Eventually([&] { return !Try(Connect({.token = "old"})).ok(); }));
  stream.Write(request);
  EXPECT_FALSE(stream.Read().has_summary());
  EXPECT_TRUE(Fails(stream.End(), StatusCode::kUnavailable, "no longer valid"));
}

}  // namespace
}  // namespace quantd::test
