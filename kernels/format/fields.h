// Which of a scheme's fields are stated: hashed into a handle, sent, and printed in a SPEC.
//
// The first release stated every field. One that was added since is stated only when it is not at
// its default. So a scheme that does not use it keeps its handle, and older programs still read it.
#pragma once

#include <string_view>
#include <type_traits>

namespace quantd::format {

bool AlwaysStated(std::string_view scheme, std::string_view field);

template <class S, class T>
bool IsDefault(std::string_view field, const T& value) {
  bool same = false;
  S().Fields([&]<class U>(std::string_view name, const U& standard) {
    if constexpr (std::is_same_v<T, U>) same |= name == field && standard == value;
  });
  return same;
}

// Calls `f(name, value)` for each.
template <class S, class F>
void VisitStatedFields(S scheme, const F& f) {
  scheme.Fields([&](std::string_view name, const auto& value) {
    if (AlwaysStated(S::kName, name) || !IsDefault<S>(name, value)) f(name, value);
  });
}

}  // namespace quantd::format
