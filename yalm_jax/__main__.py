from yalm_jax.cli import main

main()
