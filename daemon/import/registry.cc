#include "daemon/import/importer.h"

// Declares and calls the function that a format's folder defines, so that a format needs no header.
#define NDT_IMPORTER(describe)  \
  [] {                          \
    extern Importer describe(); \
    return describe();          \
  }()

namespace ndtrace {

std::span<const Importer> RegisteredImporters() {
  static const Importer kImporters[] = {
      NDT_IMPORTER(KinetoImporter), NDT_IMPORTER(NdtimelineImporter),     NDT_IMPORTER(NsysImporter),
      NDT_IMPORTER(XplaneImporter), NDT_IMPORTER(FlightRecorderImporter),
  };
  return kImporters;
}

}  // namespace ndtrace
