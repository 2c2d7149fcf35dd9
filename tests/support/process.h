// The quantd program, as a child of the test.
#pragma once

#include <absl/strings/str_cat.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "common/local_socket.h"
#include "tests/support/servers.h"

namespace quantd::test {

class ServerProcess {
 public:
  // Later flags win over the defaults here.
  explicit ServerProcess(const std::vector<std::string>& flags = {}) {
    std::vector<std::string> words = {
        std::filesystem::read_symlink("/proc/self/exe").replace_filename("quantd"),
        "--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--backend=cpu", "--pool_mib=32"};
    words.insert(words.end(), flags.begin(), flags.end());
    std::vector<char*> arguments;
    arguments.reserve(words.size() + 1);
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, log_.get(), STDERR_FILENO);
    const int error =
        posix_spawn(&pid_, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) throw std::runtime_error("cannot start " + words[0]);
    if (Eventually([&] { return PortAfter("listening on 127.0.0.1:") != 0; })) return;
    Kill();
    throw std::runtime_error("quantd did not start: " + Log());
  }
  ~ServerProcess() {
    Kill();
    if (testing::Test::HasFailure()) std::cerr << "The server's log:\n" << Log();
  }
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;

  void Kill() {
    if (pid_ == 0) return;
    kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

  void Signal(int signal) const {
    kill(pid_, signal);
    // Its threads go on serving until one of them has taken the signal.
    if (signal == SIGSTOP) waitpid(pid_, nullptr, WUNTRACED);
  }

  std::string address() const {
    return absl::StrCat("127.0.0.1:", PortAfter("listening on 127.0.0.1:"));
  }
  // The sum of a metric's series.
  double Total(const std::string& name) const {
    std::istringstream page(HttpGet(PortAfter("http://127.0.0.1:"), "/metrics").second);
    double total = 0;
    for (std::string line; std::getline(page, line);) {
      if (line.starts_with(name)) total += std::stod(line.substr(line.rfind(' ')));
    }
    return total;
  }
  int64_t ResidentBytes() const {
    int64_t pages = 0;
    std::ifstream(absl::StrCat("/proc/", pid_, "/statm")) >> pages >> pages;
    return pages * sysconf(_SC_PAGESIZE);
  }

 private:
  std::string Log() const {
    std::string text(4096, '\0');
    text.resize(pread(log_.get(), text.data(), text.size(), 0));
    return text;
  }
  int PortAfter(const std::string& words) const {
    const std::string log = Log();
    const size_t at = log.find(words);
    return at == std::string::npos ? 0 : std::stoi(log.substr(at + words.size()));
  }

  Descriptor log_{memfd_create("log", MFD_CLOEXEC)};
  pid_t pid_ = 0;
};

}  // namespace quantd::test
