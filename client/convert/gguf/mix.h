// llama.cpp's mixes, such as Q4_K_M: which tensors take which type. They are those of its b9222.
#pragma once

#include "client/convert/containers/gguf.h"

namespace quantd::convert {

struct Mix {
  std::string name;
  // For general.file_type.
  uint32_t number = 0;
  // That of most tensors.
  GgufType type;

  // Case does not matter. Throws FormatError.
  static Mix Named(std::string_view name);
};

// llama-quantize's order, in which it counts layers too.
void SortByLayer(std::vector<GgufTensor>& tensors);

// Why llama.cpp needs a tensor as it is, or null.
const char* ReasonToLeave(const GgufTensor& tensor);

// Whether it is the token embedding or the output head.
bool SpansVocabulary(const GgufTensor& tensor);

// `type`, or what takes its place in rows that do not fill its blocks.
GgufType Fitted(const GgufType& type, int64_t cols);

class Mixer {
 public:
  Mixer(Mix mix, const Gguf& model, bool has_importance);

  // Call it in the order of SortByLayer, for tensors that there is no reason to leave.
  GgufType Next(const GgufTensor& tensor);

 private:
  // Each gives a type's name, or null for the mix's own.
  const char* ForOutput(const GgufTensor& tensor) const;
  const char* ForValues(int64_t index) const;
  const char* ForDown(int64_t layer) const;
  const char* ForAttentionOutput() const;
  bool Is(std::initializer_list<std::string_view> names) const;

  Mix mix_;
  bool has_importance_;
  bool falcon_ = false;
  bool seventy_billion_ = false;
  // Whether four heads or more share their keys and values.
  bool grouped_ = false;
  // Whether the embedding is the output head too.
  bool tied_ = true;
  int64_t layers_ = 0;
  int64_t experts_ = 0;
  int64_t value_tensors_ = 0;
  int64_t values_seen_ = 0;
  int64_t downs_seen_ = 0;
};

}  // namespace quantd::convert
