// Reads the records of wire.py as words, and writes them as JSON.
#pragma once
#include <cstdio>
#include <istream>

#include "records.h"

namespace sim {

template <class T> void read(std::istream& in, T& value) {
  if constexpr (requires { in >> value; }) {
    in >> value;
  } else if constexpr (requires { value.size(); }) {
    size_t count = 0;
    for (in >> count; count; --count) {
      if constexpr (requires { typename T::key_type; }) {
        std::string key;
        in >> key >> value[key];
      } else {
        read(in, value.emplace_back());
      }
    }
  } else {
    value.each_field([&](const char*, auto& field) { read(in, field); });
  }
}

template <class T> void write(FILE* out, T& value) {
  const char* comma = "";
  if constexpr (std::is_arithmetic_v<T>) {
    fprintf(out, "%.17g", double(value));
  } else if constexpr (std::is_same_v<T, std::string>) {
    fputc('"', out);
    for (const unsigned char c : value) fprintf(out, c < ' ' || c == '"' || c == '\\' ? "\\u%04x" : "%c", c);
    fputc('"', out);
  } else if constexpr (requires { value.size(); }) {
    fputc('[', out);
    for (auto& item : value) fputs(comma, out), write(out, item), comma = ",";
    fputc(']', out);
  } else {
    fputc('{', out);
    value.each_field([&](const char* name, auto& field) {
      fprintf(out, "%s\"%s\":", comma, name), write(out, field), comma = ",";
    });
    fputc('}', out);
  }
}

}  // namespace sim
