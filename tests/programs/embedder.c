/* Runs Python from a program of its own. With -DLATE=path, it loads libpython only once main runs. */
#include <dlfcn.h>

int Py_BytesMain(int, char **);

int main(int argc, char **argv)
{
#ifdef LATE
	int (*run)(int, char **) = dlsym(dlopen(LATE, RTLD_NOW | RTLD_GLOBAL), "Py_BytesMain");

	return run(argc, argv);
#else
	return Py_BytesMain(argc, argv);
#endif
}
