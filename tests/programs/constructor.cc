// Asks for the GIL while the loader runs it, once the program says so.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

extern "C" int PyGILState_Ensure();
extern "C" void PyGILState_Release(int);

extern "C" __attribute__((constructor)) void register_plugin() {
    int tell, go;
    char byte = 0;
    if (sscanf(getenv("PIPES"), "%d %d", &tell, &go) == 2 && write(tell, &byte, 1) == 1 && read(go, &byte, 1) == 1)
        PyGILState_Release(PyGILState_Ensure());
}
