// Text for messages, and for the runner's replies, which are lines of JSON.
#pragma once
#include <iomanip>
#include <sstream>
#include <string>
#include <vector>

template <class... Parts> std::string cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

inline std::string join(const std::vector<std::string>& parts, const char* between) {
  std::string joined;
  for (const std::string& part : parts) joined += (joined.empty() ? "" : between) + part;
  return joined;
}

inline std::string json_string(const std::string& text) {
  std::string plain = text;
  for (char& c : plain)
    if (c < ' ' || c > '~') c = ' ';
  return cat(std::quoted(plain));
}

inline std::string json_hex(const void* data, size_t bytes) {
  std::ostringstream out;
  for (size_t i = 0; i < bytes; ++i)
    out << std::hex << std::setw(2) << std::setfill('0') << int(static_cast<const unsigned char*>(data)[i]);
  return json_string(out.str());
}
