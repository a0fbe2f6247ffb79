"""The BPF machinery: system calls, maps, rings and attachments."""
