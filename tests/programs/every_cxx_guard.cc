// Enters one static's guard 7 times, of which 6 throw. It starts at a line on stdin.
#include <cstdio>
#include <unistd.h>

static int tries;

static int initialize()
{
    if (++tries < 7)
        throw tries;
    return tries;
}

int main()
{
    puts(""), fflush(stdout), getchar();
    for (int i = 0; i < 101; i++) {
        try {
            static int value = initialize();
            tries += value;
        } catch (int) {
        }
    }
    puts("done"), fflush(stdout), getchar();
    _exit(0);
}
