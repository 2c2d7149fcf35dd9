// Helpers for absl::Status that the client and the server share.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>

#include <type_traits>
#include <utility>

#include "quantd/format/tensor.h"

#define QUANTD_RETURN_IF_ERROR(expression)                    \
  do {                                                        \
    if (absl::Status failure = (expression); !failure.ok()) { \
      return failure;                                         \
    }                                                         \
  } while (false)

#define QUANTD_PASTE_INNER(a, b) a##b
#define QUANTD_PASTE(a, b) QUANTD_PASTE_INNER(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` can be a declaration
#define QUANTD_ASSIGN_OR_RETURN(target, expression)    \
  auto QUANTD_PASTE(result_, __LINE__) = (expression); \
  if (!QUANTD_PASTE(result_, __LINE__).ok()) {         \
    return QUANTD_PASTE(result_, __LINE__).status();   \
  }                                                    \
  target = *std::move(QUANTD_PASTE(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace quantd {

template <class... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// A caller's text, cut short and escaped, for a message.
inline std::string Quoted(absl::string_view text) {
  return absl::StrCat("'", absl::CHexEscape(text.substr(0, 80)), "'");
}

inline constexpr const char* kPermanentMark = "quantd/permanent";

// Marks a failure that another try would only repeat, whatever its code.
inline absl::Status Permanent(absl::Status status) {
  status.SetPayload(kPermanentMark, absl::Cord());
  return status;
}
inline bool IsPermanent(const absl::Status& status) {
  return status.GetPayload(kPermanentMark).has_value();
}

// The same failure, with `context` in front of its message.
inline absl::Status Annotate(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  const absl::Status longer(status.code(), absl::StrCat(context, ": ", status.message()));
  return IsPermanent(status) ? Permanent(longer) : longer;
}

// Calls into the format layer, which knows nothing of Abseil, and turns its FormatError into
// INVALID_ARGUMENT.
template <class F, class Result = std::invoke_result_t<F>>
std::conditional_t<std::is_void_v<Result>, absl::Status, absl::StatusOr<Result>> Checked(
    const F& f) {
  try {
    if constexpr (std::is_void_v<Result>) {
      f();
      return absl::OkStatus();
    } else {
      return f();
    }
  } catch (const FormatError& error) {
    return absl::InvalidArgumentError(error.what());
  }
}

}  // namespace quantd
