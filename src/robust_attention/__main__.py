from robust_attention.cli import main

main()
