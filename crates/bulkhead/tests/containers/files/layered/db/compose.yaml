services:
  db:
    image: example/db
    user: ${DB_USER}
    network_mode: none
