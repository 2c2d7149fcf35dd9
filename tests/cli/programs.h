// Runs the built programs, in a folder of the test's own.
#pragma once

#include <absl/strings/match.h>
#include <sys/wait.h>

#include <cstdio>
#include <filesystem>
#include <fstream>

#include "client/convert/containers/safetensors.h"
#include "tests/support/servers.h"

namespace quantd::test {

struct Finished {
  int code = -1;
  // Standard output and standard error.
  std::string output;

  testing::AssertionResult With(int expected, const std::string& text = "") const {
    if (code == expected && absl::StrContains(output, text)) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << "exit " << code << ", not " << expected << " with '" << text << "':\n"
           << output;
  }
};

class ProgramTest : public testing::Test {
 protected:
  ProgramTest() {
    folder_ = testing::TempDir() + "quantd tést XXXXXX";
    if (mkdtemp(folder_.data()) == nullptr) throw std::runtime_error("cannot create " + folder_);
  }
  ~ProgramTest() override {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  std::string Path(const std::string& name) const { return folder_ + "/" + name; }

  // A shell command, with the programs on its PATH.
  Finished Shell(const std::string& command) const {
    const std::string programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
    const std::string line =
        "cd '" + folder_ + "' && PATH='" + programs + "':$PATH && { " + command + "; } 2>&1";
    FILE* pipe = popen(line.c_str(), "r");  // NOLINT(bugprone-command-processor): as a user would
    Finished finished;
    for (int c = 0; (c = std::fgetc(pipe)) != EOF;) finished.output += static_cast<char>(c);
    const int status = pclose(pipe);
    finished.code = WEXITSTATUS(status);
    return finished;
  }

  void WriteFile(const std::string& name, const std::string& content) const {
    std::ofstream(Path(name), std::ios::binary) << content;
  }

  void Save(const std::string& name, const std::map<std::string, convert::StoredTensor>& tensors,
            const convert::Metadata& metadata = {}) const {
    convert::SafetensorsWriter writer(Path(name), std::filesystem::perms::all);
    for (const auto& [key, tensor] : tensors) Must(writer.Declare(key, tensor));
    Must(writer.Begin(metadata));
    for (const auto& [key, tensor] : tensors) Must(writer.Write(key, 0, tensor.bytes));
    Must(writer.Commit());
  }

  convert::SafetensorsFile Load(const std::string& name) const {
    return Must(convert::SafetensorsFile::Open(Path(name)));
  }

 private:
  std::string folder_;
};

}  // namespace quantd::test
