/* A program to profile: nearly all of its work is 20 million turns of one loop. */

__attribute__((noinline)) static void hot_function(void)
{
	for (long turn = 0; turn < 20000000; turn++)
		__asm__ volatile("");
}

int main(void)
{
	hot_function();
	return 0;
}
