"swordfish"
