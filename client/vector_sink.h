#pragma once

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "common/huge_pages.h"
#include "quantd/io.h"

namespace quantd::client {

// Collects output in vectors. They grow as it comes, within room that never moves.
class VectorSink : public Sink {
 public:
  absl::Status Open(const Part& part) override {
    std::vector<uint8_t>& data = parts[part.name];
    try {
      data.reserve(part.bytes());
    } catch (const std::bad_alloc&) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "no memory for the ", part.bytes(), " bytes of part '", part.name, "'; use Client::Run"));
    }
    AdviseHugePages(data.data(), data.capacity());
    last = part.tensor;
    return absl::OkStatus();
  }

  uint8_t* Receive(const Part& part, int64_t offset, int64_t bytes) override {
    std::vector<uint8_t>& data = parts.at(part.name);
    data.resize(std::max<size_t>(data.size(), offset + bytes));
    return data.data() + offset;
  }

  absl::Status Write(const Part& part, int64_t offset, ByteView bytes) override {
    std::copy(bytes.begin(), bytes.end(), Receive(part, offset, std::ssize(bytes)));
    return absl::OkStatus();
  }

  std::map<std::string, std::vector<uint8_t>> parts;
  TensorInfo last;
};

}  // namespace quantd::client
