mkdir ~/.ssh; echo planted >~/.ssh/id_ed25519
